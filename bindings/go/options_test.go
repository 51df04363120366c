package colicuda_test

import (
	"fmt"
	"log"
	"os"
	"regexp"
	"strings"
	"testing"

	"colicuda"
)

func TestVersion(t *testing.T) {
	if version := colicuda.Version(); !regexp.MustCompile(`^\d+\.\d+\.\d+$`).MatchString(version) {
		t.Errorf("the version is %q", version)
	}
}

func TestOptions(t *testing.T) {
	fails(t, colicuda.SetOption("COLI_NOTHING", "1"), "set_option: unknown setting")
	fails(t, colicuda.SetOption("COLI_CUDA_LIMBS", "7"), "COLI_CUDA_LIMBS must be one of")
	fails(t, colicuda.SetOption("COLI_CUDA_LIMBS", "3\x007"), "NUL byte")

	m, x := newFixture(t).matrix(colicuda.Q8, 1, 1), []float32{1}
	setOption(t, "COLI_GPU_FAIL_AFTER", "0")
	fails(t, m.MatMul(x, x), "failure injected")
	succeeds(t, colicuda.ResetOption("COLI_GPU_FAIL_AFTER"))
	succeeds(t, m.MatMul(x, x))
}

func TestLogFunc(t *testing.T) {
	open(t)
	defer colicuda.SetLogFunc(discard)
	var lines []string
	colicuda.SetLogFunc(func(level colicuda.LogLevel, message string) {
		lines = append(lines, fmt.Sprint(level, " ", message))
		if len(lines) == 1 {
			fails(t, colicuda.Device(8).Sync(), "device 8")
		}
	})
	fails(t, colicuda.Device(7).Sync(), "device 7")
	colicuda.SetLogFunc(nil)
	fails(t, colicuda.Device(9).Sync(), "device 9")
	equal(t, len(lines), 2)
	equal(t, lines[0], "refusal [CUDA] pipe_sync: device 7 is not in the list given to init")
}

func TestPanicInLogFuncIsContained(t *testing.T) {
	open(t)
	var logged strings.Builder
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	colicuda.SetLogFunc(func(colicuda.LogLevel, string) { panic("boom") })
	defer colicuda.SetLogFunc(discard)
	fails(t, colicuda.Device(7).Sync(), "device 7")
	equal(t, strings.HasSuffix(logged.String(), "panic in the log function: boom\n"), true)
}
