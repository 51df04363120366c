package colicuda_test

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"reflect"
	"strings"
	"testing"

	"colicuda"
)

const device = colicuda.Device(0)

func TestMain(m *testing.M) {
	if err := chooseBackend(); err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}

// chooseBackend prefers a GPU, unless the environment names the backend.
func chooseBackend() error {
	colicuda.SetLogFunc(func(_ colicuda.LogLevel, line string) { fmt.Println(line) })
	defer colicuda.SetLogFunc(discard)
	if err := colicuda.SetOption("COLI_CUDA_DEVICE_MAP", "0,0"); err != nil {
		return err
	}
	if err := colicuda.Init(device); err == nil || os.Getenv("COLI_CUDA_BACKEND") != "" {
		return err
	}
	fmt.Println("no usable GPU: testing the CPU backend")
	if err := colicuda.SetOption("COLI_CUDA_BACKEND", "cpu"); err != nil {
		return err
	}
	return colicuda.Init(device)
}

func discard(colicuda.LogLevel, string) {}

// open makes sure of one open device, which tests share because opening a GPU is slow.
// It also fails the test if that leaks a tensor.
func open(t *testing.T) {
	t.Helper()
	succeeds(t, colicuda.Init(device))
	t.Cleanup(func() { equal(t, colicuda.TotalStats(), colicuda.Stats{}) })
}

func setOption(t *testing.T, name, value string) {
	t.Helper()
	succeeds(t, colicuda.SetOption(name, value))
	t.Cleanup(func() { succeeds(t, colicuda.ResetOption(name)) })
}

func closeLater(t *testing.T, resource io.Closer) {
	t.Cleanup(func() { succeeds(t, resource.Close()) })
}

func succeeds(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fails(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want one with %q", err, text)
	}
}

func failsAs(t *testing.T, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("got the error %v, want one that is %q", err, target)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func same[T any](t *testing.T, got, want []T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }

// resident copies values to a new buffer, one value past its start so that offsets are exercised.
func resident(t *testing.T, d colicuda.Device, values []float32) colicuda.View {
	t.Helper()
	buffer, err := d.Alloc(1 + len(values))
	succeeds(t, err)
	closeLater(t, buffer)
	view := slice(t, buffer.View(), 1, buffer.Len())
	succeeds(t, view.Upload(values))
	return view
}

func residentInts(t *testing.T, values ...int32) colicuda.IntView {
	t.Helper()
	view := resident(t, device, make([]float32, len(values))).Ints()
	succeeds(t, view.Upload(values))
	return view
}

func slice(t *testing.T, view colicuda.View, low, high int) colicuda.View {
	t.Helper()
	part, err := view.Slice(low, high)
	succeeds(t, err)
	return part
}

func download(t *testing.T, view colicuda.View) []float32 {
	t.Helper()
	values := poisoned(view.Len())
	succeeds(t, view.Download(values))
	return values
}
