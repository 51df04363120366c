//go:build !colicuda_shared && !colicuda_static

package colicuda

// Links the checkout's library. Each way of linking has its own file, because Go's build cache
// does not notice a tag that changes only a pkg-config directive.

/*
#cgo CFLAGS: -I${SRCDIR}/../../include
#cgo LDFLAGS: -L${SRCDIR}/../../target/release -lcoli_cuda
#cgo LDFLAGS: -Wl,-rpath,${SRCDIR}/../../target/release
// Makes the rpath a RUNPATH, which LD_LIBRARY_PATH outranks.
#cgo linux LDFLAGS: -Wl,--enable-new-dtags
*/
import "C"
