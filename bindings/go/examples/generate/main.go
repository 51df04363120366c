// Generate continues a prompt with a GGUF model of the llama, qwen3 or qwen3moe architecture.
//
//	go run ./examples/generate -model model.gguf -prompt 'The capital of France is' -n 20
//
// It is a whole runtime on the package colicuda. Read forward.go first: it is the model.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"

	"colicuda"
)

func main() {
	err := run(os.Args[1:], os.Stdout, os.Stderr)
	if errors.Is(err, colicuda.ErrOutOfMemory) {
		err = fmt.Errorf("the model and its cache are too large for the device: %w", err)
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "generate:", err)
		os.Exit(1)
	}
}

// run checks all that it can before it spends time on opening the device and loading.
func run(args []string, stdout, stderr io.Writer) error {
	// Every failure also comes back as an error, and should be told once.
	colicuda.SetLogFunc(func(colicuda.LogLevel, string) {})
	o, err := parseOptions(args, stderr)
	if err != nil {
		return err
	}
	file, err := openGGUF(o.model)
	if err != nil {
		return err
	}
	defer file.Close()
	c, err := readConfig(file)
	if err != nil {
		return fmt.Errorf("%s: %w", o.model, err)
	}
	p, err := readPrompt(file, o)
	if err != nil {
		return err
	}
	if o.tokenize {
		_, err := fmt.Fprintln(stdout, formatIDs(p.ids))
		return err
	}
	if err := p.check(c, o.newTokens); err != nil && !o.bench {
		return err
	}

	if o.f16 {
		if err := colicuda.SetOption("COLI_CUDA_F16", "1"); err != nil {
			return err
		}
	}
	if err := openDevice(stderr); err != nil {
		return err
	}
	m, err := loadModel(file, c, stderr)
	if err != nil {
		return err
	}
	defer m.Close()
	if o.bench {
		return bench(m, o, benchCases, stdout)
	}
	return generate(m, p, o, stdout, stderr)
}

// openDevice prefers a GPU, unless the environment names the backend.
func openDevice(stderr io.Writer) error {
	err := colicuda.Init(device)
	if err == nil || os.Getenv("COLI_CUDA_BACKEND") != "" {
		return err
	}
	fmt.Fprintf(stderr, "using the slow CPU backend (%v)\n", err)
	if err := colicuda.SetOption("COLI_CUDA_BACKEND", "cpu"); err != nil {
		return err
	}
	return colicuda.Init(device)
}
