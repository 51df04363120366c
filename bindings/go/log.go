package colicuda

/*
#include "coli_cuda.h"
extern void colicudaLog(int level, char *message, void *user);
*/
import "C"

import (
	"fmt"
	"log"
	"sync"
	"sync/atomic"
	"unsafe"
)

// LogLevel says what a log line is about.
type LogLevel int

// The levels, from the least talkative to the most.
const (
	LogError   LogLevel = C.COLI_CUDA_LOG_ERROR   // the driver failed, or memory ran out
	LogInfo    LogLevel = C.COLI_CUDA_LOG_INFO    // a device was opened
	LogRefusal LogLevel = C.COLI_CUDA_LOG_REFUSAL // the library refused a call's arguments
)

func (l LogLevel) String() string {
	switch l {
	case LogError:
		return "error"
	case LogInfo:
		return "info"
	case LogRefusal:
		return "refusal"
	}
	return fmt.Sprintf("LogLevel(%d)", int(l))
}

// LogFunc receives one log line, without a newline.
type LogFunc func(level LogLevel, message string)

var (
	logFunc atomic.Pointer[LogFunc]
	// logSwitch makes logFunc and the library's callback change together.
	logSwitch sync.Mutex
)

// SetLogFunc sends the library's lines of every level to f instead of stderr. Nil restores stderr.
//
// f runs within the call that logs, so on several goroutines at once, and may use this package.
// A panic in f goes to the standard logger and no further. f must not call runtime.Goexit.
func SetLogFunc(f LogFunc) {
	logSwitch.Lock()
	defer logSwitch.Unlock()
	if f == nil {
		C.coli_cuda_set_log_callback(nil, nil)
		logFunc.Store(nil)
		return
	}
	logFunc.Store(&f)
	C.coli_cuda_set_log_callback(C.ColiCudaLogCallback(C.colicudaLog), nil)
}

//export colicudaLog
func colicudaLog(level C.int, message *C.char, _ unsafe.Pointer) {
	// Go would unwind through the library's frames without running their cleanup.
	defer func() {
		if cause := recover(); cause != nil {
			log.Print(errorPrefix, "panic in the log function: ", cause)
		}
	}()
	if f := logFunc.Load(); f != nil {
		(*f)(LogLevel(level), C.GoString(message))
	}
}
