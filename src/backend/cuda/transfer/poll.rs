//! Polls pinned memory for an output that kernels are still writing.
//!
//! Each float is its own flag, so no kernel has to signal: the host marks the whole output unwritten
//! first, and copies each block once no mark is left in it.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::copy_pool::CopyPool;
use super::nontemporal::copy_past_cache;
use crate::backend::Transfer;
use crate::backend::cuda::driver::context::Stream;
use crate::backend::cuda::driver::memory::PinnedMemory;
use crate::error::Result;

/// A NaN that GPUs do not produce. Where a copy brings one, the host merely waits for the stream.
const UNWRITTEN: [u8; 4] = [0xff; 4];
const BLOCK_BYTES: usize = 4096;
/// How often a waiting host asks whether the stream has ended or failed.
const QUERY_INTERVAL: Duration = Duration::from_micros(50);
/// A call that moves less, both ways together, loses more by involving the copy threads than they save.
const MIN_SHARED_CALL_BYTES: usize = 96 << 10;

/// The pieces in which the copy threads share the output of a call, if they do.
pub(crate) fn shared_piece_bytes(transfer: &Transfer, pool: &CopyPool) -> Option<usize> {
    let worthwhile = transfer.input.len() + transfer.output_bytes >= MIN_SHARED_CALL_BYTES;
    pool.piece_bytes(transfer.output_bytes).filter(|_| worthwhile)
}

pub(crate) fn mark_unwritten(output: &mut [u8], piece_bytes: Option<usize>, pool: &CopyPool) {
    static MARKS: [u8; CopyPool::MAX_PIECE_BYTES] = [UNWRITTEN[0]; CopyPool::MAX_PIECE_BYTES];
    match piece_bytes {
        None => output.fill(UNWRITTEN[0]),
        // Marks that stayed in the helpers' caches would slow the device's writes.
        Some(piece_bytes) => pool.each_piece(output, piece_bytes, |_, piece| {
            copy_past_cache(piece, &MARKS[..piece.len()])
        }),
    }
}

/// Fills `target` from the start of `source`, which work on `stream` is writing.
pub(crate) fn take(
    source: &PinnedMemory,
    target: &mut [u8],
    piece_bytes: Option<usize>,
    stream: &Stream,
    pool: &CopyPool,
) -> Result<()> {
    let bytes = target.len();
    let Some(piece_bytes) = piece_bytes else {
        return take_pieces(&mut [Piece::new(source, 0, target)], stream, pool);
    };
    let mut pieces: Vec<_> = (target.chunks_mut(piece_bytes).enumerate())
        .map(|(index, target)| Piece::new(source, index * piece_bytes, target))
        .collect();
    let await_float_before = |end: usize| {
        let mut float = UNWRITTEN;
        take_pieces(&mut [Piece::new(source, end - float.len(), &mut float)], stream, pool)
    };
    // Helpers cannot yield while they hold a piece. So they join for one round when the output
    // begins to arrive, and if its kernel takes longer than that, again when its end is there.
    await_float_before(BLOCK_BYTES)?;
    if take_round(&mut pieces, pool) {
        return Ok(());
    }
    await_float_before(bytes)?;
    take_pieces(&mut pieces, stream, pool)
}

/// Whether everything was taken. It ends by a deadline, because only the caller can ask the driver.
fn take_round(pieces: &mut [Mutex<Piece>], pool: &CopyPool) -> bool {
    let deadline = Instant::now() + QUERY_INTERVAL;
    pool.share(pieces.len(), &|index| pieces[index].lock().take_until(deadline));
    pieces.iter_mut().all(|piece| piece.get_mut().rest.is_empty())
}

fn take_pieces(pieces: &mut [Mutex<Piece>], stream: &Stream, pool: &CopyPool) -> Result<()> {
    while !take_round(pieces, pool) {
        if stream.is_idle()? {
            pieces.iter_mut().for_each(|piece| piece.get_mut().take_as_it_is());
            break;
        }
    }
    Ok(())
}

/// What is still missing of a part of the output.
struct Piece<'a> {
    source: &'a PinnedMemory,
    offset: usize,
    rest: &'a mut [u8],
}

impl<'a> Piece<'a> {
    fn new(source: &'a PinnedMemory, offset: usize, target: &'a mut [u8]) -> Mutex<Self> {
        Mutex::new(Self { source, offset, rest: target })
    }

    /// Takes blocks in order, and gives up on one that is not there by the deadline.
    fn take_until(&mut self, deadline: Instant) {
        prefetch_for_writing(&self.rest[..self.rest.len().min(CopyPool::MAX_PIECE_BYTES)]);
        while !self.rest.is_empty() {
            if !self.take_block() {
                if Instant::now() > deadline {
                    return;
                }
                std::hint::spin_loop();
            }
        }
    }

    fn take_block(&mut self) -> bool {
        let bytes = self.rest.len().min(BLOCK_BYTES);
        // Polling one word keeps the host off the lines that the device is writing.
        let mut last = UNWRITTEN;
        self.source.peek(self.offset + bytes - last.len(), &mut last);
        if last == UNWRITTEN {
            return false;
        }
        self.source.peek(self.offset, &mut self.rest[..bytes]);
        let written = is_written(&self.rest[..bytes]);
        if written {
            self.offset += bytes;
            self.rest = &mut std::mem::take(&mut self.rest)[bytes..];
        }
        written
    }

    fn take_as_it_is(&mut self) {
        self.source.peek(self.offset, self.rest);
    }
}

/// Takes the lines from other cores' caches now, which would otherwise delay the copy into them.
fn prefetch_for_writing(target: &[u8]) {
    const CACHE_LINE_BYTES: usize = 64;
    for _line in target.chunks(CACHE_LINE_BYTES) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: it is only a hint, and a CPU that lacks it does nothing.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line.as_ptr(), options(nostack, readonly));
        }
    }
}

fn is_written(floats: &[u8]) -> bool {
    // No early exit, so that the loop is vectorised.
    !floats.as_chunks().0.iter().fold(false, |missing, float| missing | (*float == UNWRITTEN))
}
