//go:build colicuda_static

package colicuda

// Links the installed static library.

/*
#cgo pkg-config: coli_cuda-static
*/
import "C"
