package colicuda_test

import (
	"runtime"
	"strings"
	"testing"

	"colicuda"
)

// checkIssue issues a group, spoils its input, computes something else and takes the rows.
func checkIssue(f fixture) {
	t := f.t
	group, x, want := f.group()
	y := poisoned(len(x))
	pending, err := group.Issue(x)
	succeeds(t, err)
	fails(t, errorOf(group.Issue(x)), "already has a group in flight")
	succeeds(t, group.Forward(x, x))
	fails(t, pending.Take(y[1:]), "y has length 239, want 240")
	succeeds(t, pending.Take(y))

	// Neither the rows nor the old Pending have anything to do with the next group.
	next, err := group.Issue(x)
	succeeds(t, err)
	failsAs(t, pending.Take(y), colicuda.ErrClosed)
	succeeds(t, pending.Close())
	succeeds(t, next.Take(x))
	near(t, y, want, productTolerance)
}

func TestIssueAndTake(t *testing.T) { checkIssue(newFixture(t)) }

func TestRefusedAndClosedIssuesFreeTheDevice(t *testing.T) {
	f := newFixture(t)
	group, x, _ := f.group()
	tooLong := colicuda.Group{{Expert: group[0].Expert, Rows: 1025}}
	fails(t, errorOf(tooLong.Issue(f.values(1025*width))), "expert_group_issue: an issue takes up to")
	fails(t, errorOf(group.Issue(x[1:])), "x has length 239")
	for i := 0; i < 2; i++ {
		pending, err := group.Issue(x)
		succeeds(t, err)
		succeeds(t, pending.Close())
	}
	fails(t, new(colicuda.Pending).Take(nil), "does not come from Issue")
}

func TestGoroutinesTakeTheirOwnRows(t *testing.T) {
	m := newFixture(t).mlps(1)[0]
	concurrently(t, func(t *testing.T, worker int) {
		f := fixtureOn(t, device)
		f.random.Seed(int64(worker))
		for done := 0; done < 10; runtime.Gosched() {
			x := f.values((1 + worker) * width)
			pending, err := colicuda.Group{{Expert: m.Expert, Rows: 1 + worker}}.Issue(x)
			if err != nil && strings.Contains(err.Error(), "in flight") {
				continue
			}
			succeeds(t, err)
			y := poisoned(len(x))
			succeeds(t, pending.Take(y))
			near(t, y, mapRows(x, width, m.apply), productTolerance)
			done++
		}
	})
}
