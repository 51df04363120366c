//! Threads that help with large host copies, and other passes over host memory. One core cannot
//! keep up with the bus.
//!
//! The caller always copies too and never waits for a helper to wake, so the pool cannot make a
//! copy slower by more than a piece.

use std::slice::from_raw_parts_mut;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};

use super::contention::Contention;
use super::nontemporal::copy_past_cache;

const MIN_PIECE_BYTES: usize = 8 << 10;
const PAGE_BYTES: usize = 4096;
/// Below this, handing out pieces costs about as much as it saves.
const MIN_SHARED_BYTES: usize = 64 << 10;
/// The same while other threads want the helpers' cores.
const MIN_CONTENDED_BYTES: usize = 512 << 10;
/// How long a helper looks for more work before it sleeps. Waking takes as long as a whole copy of
/// a few megabytes, and this spans a layer of a decode step even on a slow host.
const LINGER: Duration = Duration::from_millis(1);
/// How long the caller spins for the last pieces before it offers its core.
const PATIENCE: Duration = Duration::from_micros(20);
const MAX_DEFAULT_THREADS: usize = 7;
/// Fewer pieces of other work than this are not worth waking a helper for.
const MIN_SHARED_PIECES: usize = 4;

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
    /// Helpers see a job at the same moment, and must not queue up to read it.
    latest: RwLock<Option<Arc<Job>>>,
    /// Changes with each job and on closing.
    serial: AtomicUsize,
    /// Held by a helper from its last look at `serial` until it sleeps.
    dozing: Mutex<()>,
    posted: Condvar,
    closed: AtomicBool,
    contention: Contention,
}

impl Board {
    fn post(&self, job: Option<Arc<Job>>) {
        let _previous = std::mem::replace(&mut *self.latest.write(), job);
        self.serial.fetch_add(1, Ordering::Release);
        drop(self.dozing.lock());
        self.posted.notify_one();
    }

    fn help(&self) {
        let mut seen = 0;
        while !self.closed.load(Ordering::Acquire) {
            self.await_post(seen);
            seen = self.serial.load(Ordering::Acquire);
            let job = self.latest.read().clone();
            // Each helper wakes two more, so the caller pays for one wake-up only.
            self.posted.notify_one();
            self.posted.notify_one();
            if let Some(job) = job {
                job.work();
            }
        }
    }

    fn await_post(&self, seen: usize) {
        let is_idle = || self.serial.load(Ordering::Acquire) == seen;
        let idle_since = Instant::now();
        while is_idle() {
            if idle_since.elapsed() > LINGER {
                return self.posted.wait_while(&mut self.dozing.lock(), |()| is_idle());
            }
            // Engines run a thread on every core. Spinning here would hold one of those up, and
            // with it the whole parallel region.
            self.contention.yield_core();
        }
    }
}

pub(crate) struct CopyPool {
    threads: usize,
    started: Once,
    board: Arc<Board>,
}

impl CopyPool {
    pub const MAX_PIECE_BYTES: usize = 32 << 10;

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
        assert_eq!(target.len(), source.len());
        let Some(piece_bytes) = self.piece_bytes(source.len()) else {
            return copy_past_cache(target, source);
        };
        self.each_piece(target, piece_bytes, |offset, piece| {
            copy_past_cache(piece, &source[offset..offset + piece.len()]);
        });
    }

    /// The pieces in which threads share this many bytes. `None` if the caller does better alone.
    pub fn piece_bytes(&self, bytes: usize) -> Option<usize> {
        let worthwhile = match bytes {
            ..MIN_SHARED_BYTES => false,
            MIN_SHARED_BYTES..MIN_CONTENDED_BYTES => {
                !self.board.contention.is_contended(Instant::now())
            }
            _ => true,
        };
        (self.threads > 0 && worthwhile).then(|| {
            let even = bytes.div_ceil(self.threads + 1).next_multiple_of(PAGE_BYTES);
            even.clamp(MIN_PIECE_BYTES, Self::MAX_PIECE_BYTES)
        })
    }

    /// Calls `work`, which must not panic, with the offset and the bytes of each piece of `target`.
    pub fn each_piece(
        &self,
        target: &mut [u8],
        piece_bytes: usize,
        work: impl Fn(usize, &mut [u8]) + Sync,
    ) {
        let (start, bytes) = (target.as_mut_ptr() as usize, target.len());
        self.share(bytes.div_ceil(piece_bytes), &|piece| {
            let offset = piece * piece_bytes;
            let length = piece_bytes.min(bytes - offset);
            // SAFETY: the piece is within `target`, which is still borrowed, and is ours alone.
            work(offset, unsafe { from_raw_parts_mut((start + offset) as *mut u8, length) });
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
                    for bytes in [0, 1, MIN_SHARED_BYTES, MIN_SHARED_BYTES + 1, (1600 << 10) - 7] {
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
