//go:build colicuda_shared && !colicuda_static

package colicuda

// Links the installed shared library.

/*
#cgo pkg-config: coli_cuda
*/
import "C"
