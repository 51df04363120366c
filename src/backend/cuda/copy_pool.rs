//! Threads that help with large host copies, and other passes over host memory. One core cannot
//! keep up with the bus.
//!
//! The caller always copies too and never waits for a helper to wake, so the pool cannot make a
//! copy slower by more than a piece.

use std::slice::from_raw_parts_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::uncached::copy_past_cache;

const PIECE_BYTES: usize = 32 << 10;
/// Below this, handing out pieces costs about as much as it saves.
const MIN_SHARED_BYTES: usize = 128 << 10;
/// How long a helper looks for more work before it sleeps. Waking takes as long as a whole copy of
/// a few megabytes, and this spans a layer of a decode step even on a slow host.
const LINGER: Duration = Duration::from_millis(1);
/// How long the caller spins for the last pieces before it offers its core.
const PATIENCE: Duration = Duration::from_micros(20);
const MAX_DEFAULT_THREADS: usize = 7;
/// Fewer pieces of other work than this are not worth waking a helper for.
const MIN_SHARED_PIECES: usize = MIN_SHARED_BYTES / PIECE_BYTES;

type Work<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    /// Followed only between a piece's claim and its completion. Its owner does not return before
    /// every piece is complete.
    work: *const Work<'static>,
    pieces: usize,
    claimed: AtomicUsize,
    completed: AtomicUsize,
}

// SAFETY: the pointer stands for a shared reference to something that is `Sync`.
unsafe impl Send for Job {}
// SAFETY: as for `Send`.
unsafe impl Sync for Job {}

impl Job {
    fn work(&self) {
        loop {
            let piece = self.claimed.fetch_add(1, Ordering::Relaxed);
            if piece >= self.pieces {
                return;
            }
            // SAFETY: a piece is incomplete, so the work is still borrowed.
            unsafe { (*self.work)(piece) };
            self.completed.fetch_add(1, Ordering::Release);
        }
    }
}

#[derive(Default)]
struct Board {
    latest: Mutex<Option<Arc<Job>>>,
    /// Changes, under the lock of `latest`, with each job and on closing.
    serial: AtomicUsize,
    posted: Condvar,
    closed: AtomicBool,
}

impl Board {
    fn post(&self, job: Option<Arc<Job>>) {
        let mut latest = self.latest.lock();
        *latest = job;
        self.serial.fetch_add(1, Ordering::Release);
        drop(latest);
        self.posted.notify_one();
    }

    fn help(&self) {
        let mut seen = 0;
        while !self.closed.load(Ordering::Acquire) {
            let idle_since = Instant::now();
            while self.serial.load(Ordering::Acquire) == seen && idle_since.elapsed() < LINGER {
                // Engines run a thread on every core. Spinning here would hold one of those up,
                // and with it the whole parallel region.
                std::thread::yield_now();
            }
            let mut latest = self.latest.lock();
            self.posted.wait_while(&mut latest, |_| self.serial.load(Ordering::Acquire) == seen);
            seen = self.serial.load(Ordering::Acquire);
            let job = latest.clone();
            drop(latest);
            // Each helper wakes two more, so the caller pays for one wake-up only.
            self.posted.notify_one();
            self.posted.notify_one();
            if let Some(job) = job {
                job.work();
            }
        }
    }
}

pub(super) struct CopyPool {
    threads: usize,
    started: Once,
    board: Arc<Board>,
}

impl CopyPool {
    /// The pool that all devices share. `None` takes up to half of the cores, the caller's included.
    pub fn shared(threads: Option<usize>) -> Arc<Self> {
        static CURRENT: Mutex<Weak<CopyPool>> = Mutex::new(Weak::new());
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads =
            threads.unwrap_or_else(|| (cores() / 2).saturating_sub(1).min(MAX_DEFAULT_THREADS));
        let mut current = CURRENT.lock();
        current.upgrade().filter(|pool| pool.threads == threads).unwrap_or_else(|| {
            let pool = Arc::new(Self { threads, started: Once::new(), board: Arc::default() });
            *current = Arc::downgrade(&pool);
            pool
        })
    }

    /// Copies from pinned memory. A small result stays in the cache, since the caller reads it next.
    pub fn copy_out(&self, target: &mut [u8], source: &[u8]) {
        if source.len() < MIN_SHARED_BYTES {
            target.copy_from_slice(source);
        } else {
            self.copy(target, source);
        }
    }

    /// Copies past the cache, with helpers if it is worth it.
    pub fn copy(&self, target: &mut [u8], source: &[u8]) {
        if self.threads == 0 || source.len() < MIN_SHARED_BYTES {
            return copy_past_cache(target, source);
        }
        assert_eq!(target.len(), source.len());
        let start = target.as_mut_ptr() as usize;
        self.share(source.len().div_ceil(PIECE_BYTES), &|piece| {
            let offset = piece * PIECE_BYTES;
            let source = &source[offset..source.len().min(offset + PIECE_BYTES)];
            // SAFETY: the piece is within `target`, which is still borrowed, and is ours alone.
            let target = unsafe { from_raw_parts_mut((start + offset) as *mut u8, source.len()) };
            copy_past_cache(target, source);
        });
    }

    /// Calls `work`, which must not panic, once for each of `pieces`.
    pub fn share(&self, pieces: usize, work: &Work) {
        if self.threads == 0 || pieces < MIN_SHARED_PIECES {
            return (0..pieces).for_each(work);
        }
        self.started.call_once(|| self.spawn_helpers());
        let job = Arc::new(Job {
            // SAFETY: only the lifetime changes, which `Job` upholds.
            work: unsafe { std::mem::transmute::<&Work, &Work<'static>>(work) },
            pieces,
            claimed: AtomicUsize::new(0),
            completed: AtomicUsize::new(0),
        });
        self.board.post(Some(job.clone()));
        job.work();
        let since = Instant::now();
        while job.completed.load(Ordering::Acquire) < pieces {
            // A long wait means that a helper lost its core, perhaps to us.
            if since.elapsed() < PATIENCE {
                std::hint::spin_loop()
            } else {
                std::thread::yield_now()
            }
        }
    }

    fn spawn_helpers(&self) {
        for _ in 0..self.threads {
            let board = self.board.clone();
            // If the system refuses a thread, copies are only slower.
            let _ = std::thread::Builder::new()
                .name("coli-cuda-copy".into())
                .spawn(move || board.help());
        }
    }
}

impl Drop for CopyPool {
    fn drop(&mut self) {
        self.board.closed.store(true, Ordering::Release);
        self.board.post(None);
        self.board.posted.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn concurrent_copies_of_any_length_are_exact() {
        let pool = CopyPool::shared(Some(3));
        std::thread::scope(|scope| {
            for seed in 1..4 {
                let pool = &pool;
                scope.spawn(move || {
                    for bytes in
                        [0, 1, MIN_SHARED_BYTES, MIN_SHARED_BYTES + 1, 50 * PIECE_BYTES - 7]
                    {
                        let source: Vec<u8> =
                            (0..bytes).map(|i| (i * seed % 251) as u8 + 1).collect();
                        let mut target = vec![0; bytes];
                        pool.copy(&mut target, &source);
                        assert!(target == source, "{bytes} bytes");
                    }
                });
            }
        });
        let board = Arc::downgrade(&pool.board);
        drop(pool);
        let deadline = Instant::now() + Duration::from_secs(10);
        while board.strong_count() > 0 {
            assert!(Instant::now() < deadline, "the helpers outlived their pool");
            std::thread::yield_now();
        }
    }
}
