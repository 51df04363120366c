package colicuda_test

import (
	"testing"

	"colicuda"
)

const modelWidth = 13

// projectedCase is an attentionCase with an output projection.
type projectedCase struct {
	colicuda.ProjectedAttention
	inner  attentionCase
	output matrix
}

func (f fixture) projected() projectedCase {
	a, output := f.attention(colicuda.Q4Grouped), f.matrix(colicuda.Q8, outWidth, modelWidth)
	return projectedCase{colicuda.ProjectedAttention{Attention: a.Attention, Output: output.Tensor}, a, output}
}

func (p projectedCase) apply(q, latent, rope []float32) (out []float64) {
	p.inner.latent, p.inner.rope = latent, rope
	for context := p.inner.apply(q); len(context) > 0; context = context[outWidth:] {
		out = append(out, p.output.apply(context[:outWidth])...)
	}
	return out
}

// checkRagged attends from a fresh query for each sequence.
func (p projectedCase) checkRagged(f fixture, sequences []colicuda.Sequence) {
	f.t.Helper()
	q, out := f.values(len(sequences)*qWidth), poisoned(len(sequences)*modelWidth)
	var want []float64
	for i, s := range sequences {
		want = append(want, p.apply(q[i*qWidth:][:qWidth], s.Latent, s.Rope)...)
	}
	succeeds(f.t, p.ForwardRagged(out, q, sequences))
	near(f.t, out, want, attentionTolerance)
}

// sequences returns caches of one to three tokens, with keys from 0.
func (f fixture) sequences(count int) []colicuda.Sequence {
	sequences := make([]colicuda.Sequence, count)
	for i := range sequences {
		tokens := 1 + i%3
		sequences[i] = colicuda.Sequence{
			Key: uint32(i), Latent: f.values(tokens * latentDim), Rope: f.values(tokens * ropeDim),
		}
	}
	return sequences
}

func TestProjectedAttentionInEveryForm(t *testing.T) {
	f := newFixture(t)
	p, q := f.projected(), f.values(3*qWidth)
	want := p.apply(q, p.inner.latent, p.inner.rope)
	qView, latent, rope := resident(t, device, q), resident(t, device, p.inner.latent), resident(t, device, p.inner.rope)
	fromHost, toHost := poisoned(len(want)), poisoned(len(want))
	out := resident(t, device, toHost)
	succeeds(t, p.Forward(fromHost, q, p.inner.latent, p.inner.rope))
	succeeds(t, p.ForwardToHost(toHost, qView, latent, rope))
	succeeds(t, p.ForwardDevice(out, qView, latent, rope))
	for _, got := range [][]float32{fromHost, toHost, download(t, out)} {
		near(t, got, want, attentionTolerance)
	}

	fails(t, p.ForwardToHost(toHost[1:], qView, latent, rope), "out has length 38, want 3 x 13")
	fails(t, p.ForwardDevice(colicuda.View{}, qView, latent, rope), "out has length 0")
	p.Output = nil
	fails(t, p.ForwardDevice(out, qView, latent, rope), "Output is nil")
}

func TestRaggedAttentionAtItsLimits(t *testing.T) {
	f := newFixture(t)
	p, sequences := f.projected(), f.sequences(513)
	p.checkRagged(f, sequences[:512])

	q, out := f.values(513*qWidth), poisoned(513*modelWidth)
	fails(t, p.ForwardRagged(out, q, sequences), "up to 512 sequences")
	q, out = q[:qWidth], out[:modelWidth]
	fails(t, p.ForwardRagged(out, q, nil), "sequences has length 0, want 1")
	fails(t, p.ForwardRagged(out, q, []colicuda.Sequence{{}}), "latent has length 0")
	fails(t, p.ForwardRagged(out, q, []colicuda.Sequence{{Latent: sequences[1].Latent, Rope: sequences[0].Rope}}),
		"rope has length 6, want 2 x 6")
	p.Output = p.Attention.KVB
	fails(t, p.ForwardRagged(poisoned(p.Output.Spec().Out), q, sequences[:1]), "attention_project_ragged: ")
}

// The workers use the same keys for different caches, which move in memory as they grow.
func TestRaggedCachesUnderGarbageCollection(t *testing.T) {
	p := newFixture(t).projected()
	concurrently(t, func(t *testing.T, worker int) {
		f := fixtureOn(t, device)
		f.random.Seed(int64(worker))
		sequences := f.sequences(4)
		for step := 0; step < 5; step++ {
			p.checkRagged(f, sequences)
			for i := range sequences {
				s := &sequences[i]
				s.Latent, s.Rope = append(s.Latent, f.values(latentDim)...), append(s.Rope, f.values(ropeDim)...)
			}
		}
	})
}
