package colicuda_test

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"colicuda"
)

// concurrently runs work as eight subtests at once, under constant garbage collection.
func concurrently(t *testing.T, work func(t *testing.T, worker int)) {
	var running atomic.Int32
	const workers = 8
	running.Store(workers)
	for worker := 0; worker < workers; worker++ {
		go func(worker int) {
			defer running.Add(-1)
			t.Run(fmt.Sprint(worker), func(t *testing.T) { work(t, worker) })
		}(worker)
	}
	for running.Load() > 0 {
		runtime.GC()
	}
}

func TestConcurrentUploadsAndCompute(t *testing.T) {
	shared := newFixture(t).mlps(3)
	layer := newLayer(t, shared)
	concurrently(t, func(t *testing.T, worker int) {
		f := fixtureOn(t, device)
		f.random.Seed(int64(worker))
		for _, format := range allFormats {
			m, x, y := f.matrix(format, width, width), f.values(routedValues), poisoned(routedValues)
			yView := resident(t, device, y)
			succeeds(t, m.MatMulDevice(yView, resident(t, device, x)))
			succeeds(t, m.Close())
			succeeds(t, layer.Forward(y, x, routing))
			near(t, y, routedSum(shared, x), productTolerance)
			near(t, download(t, yView), mapRows(x, width, m.apply), productTolerance)
		}
	})
}

func TestEachGoroutineGetsItsOwnError(t *testing.T) {
	open(t)
	concurrently(t, func(t *testing.T, worker int) {
		for i := 0; i < 200; i++ {
			d := colicuda.Device(1 + 1000*worker + i)
			fails(t, d.Sync(), fmt.Sprintf("device %d is not", d))
			if i%20 == 0 {
				runtime.Gosched()
			}
		}
	})
}

func TestCloseDuringUse(t *testing.T) {
	f := newFixture(t)
	// The buffer is freed by whichever call leaves last, and a second free would be logged.
	colicuda.SetLogFunc(func(_ colicuda.LogLevel, line string) {
		if strings.Contains(line, "_free") {
			t.Error(line)
		}
	})
	defer colicuda.SetLogFunc(discard)
	m, x := f.matrix(colicuda.Q8, width, width), f.values(64*width)
	want := mapRows(x, width, m.apply)
	buffer, err := device.Alloc(len(x))
	succeeds(t, err)
	succeeds(t, buffer.View().Upload(x))

	var closing sync.WaitGroup
	defer closing.Wait()
	concurrently(t, func(t *testing.T, _ int) {
		closing.Add(1)
		time.AfterFunc(5*time.Millisecond, func() {
			defer closing.Done()
			equal(t, m.Close() == nil && buffer.Close() == nil, true)
		})
		for {
			y := poisoned(len(x))
			err := buffer.View().Download(y)
			if err == nil {
				err = m.MatMul(y, y)
			}
			if err != nil {
				failsAs(t, err, colicuda.ErrClosed)
				return
			}
			near(t, y, want, productTolerance)
		}
	})
}
