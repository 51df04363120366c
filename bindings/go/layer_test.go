package colicuda_test

import (
	"testing"

	"colicuda"
)

// routing has a repeat, a skip and a token without experts. It never names entry 3.
var routing = colicuda.Routing{
	IDs:     []int32{2, 0, 1, 1, colicuda.Skip, 2, colicuda.Skip, colicuda.Skip},
	Weights: []float32{0.75, 0.25, 0.5, -1, 9, 2, 9, 9},
	TopK:    2,
}

const routedValues = 4 * width

// newLayer returns a layer of the experts and one entry that is not resident.
func newLayer(t *testing.T, mlps []mlp) *colicuda.Layer {
	t.Helper()
	experts := make([]colicuda.Expert, len(mlps)+1)
	for i, m := range mlps {
		experts[i] = m.Expert
	}
	layer, err := colicuda.NewLayer(experts)
	succeeds(t, err)
	return layer
}

func routedSum(mlps []mlp, x []float32) []float64 {
	y := make([]float64, len(x))
	for pick, id := range routing.IDs {
		if start := pick / routing.TopK * width; id != colicuda.Skip {
			addScaled(y[start:], float64(routing.Weights[pick]), mlps[id].apply(widen(x[start:][:width])))
		}
	}
	return y
}

func TestLayerForward(t *testing.T) {
	f := newFixture(t)
	mlps, x, y := f.mlps(3), f.values(routedValues), poisoned(routedValues)
	layer, want, yView := newLayer(t, mlps), routedSum(mlps, x), resident(t, device, y)
	succeeds(t, layer.Forward(y, x, routing))
	near(t, y, want, productTolerance)
	succeeds(t, layer.ForwardDevice(yView, resident(t, device, x), routing))
	near(t, download(t, yView), want, productTolerance)
}

func TestLayerRefusals(t *testing.T) {
	f := newFixture(t)
	mlps, x := f.mlps(3), f.values(width)
	layer := newLayer(t, mlps)
	pick := func(id int32) colicuda.Routing {
		return colicuda.Routing{IDs: []int32{id}, Weights: []float32{1}, TopK: 1}
	}
	fails(t, errorOf(colicuda.NewLayer(nil)), "the expert count must be")
	fails(t, errorOf(colicuda.NewLayer(make([]colicuda.Expert, 2))), "no resident expert")
	fails(t, errorOf(colicuda.NewLayer([]colicuda.Expert{{Up: mlps[0].Up}})), "Gate is nil")
	fails(t, new(colicuda.Layer).Forward(x, x, pick(0)), "does not come from NewLayer")
	fails(t, layer.Forward(x, x, colicuda.Routing{}), "TopK must be")
	fails(t, layer.Forward(x, x, routing), "IDs has length 8, want 1 x 2")
	fails(t, layer.Forward(x, x, colicuda.Routing{IDs: []int32{0}, TopK: 1}), "Weights has length 0")
	fails(t, layer.Forward(x, x, pick(3)), "moe: expert 3: gate is NULL")
	fails(t, layer.Forward(x, x, pick(4)), "moe: expert id 4 is outside")

	succeeds(t, mlps[0].Up.Close())
	failsAs(t, layer.Forward(x, x, pick(0)), colicuda.ErrClosed)
	succeeds(t, layer.Forward(x, x, pick(1)))
}
