//! Device copies of host attention caches, which save sending a whole history for every token.
//!
//! Nothing tells us when the host rewrites a row, so every call hashes every row, in blocks, and
//! sends the blocks whose hash changed. Reading alone is several times faster than sending.

use std::collections::HashMap;
use std::sync::OnceLock;

use twox_hash::XxHash3_128;

use super::attention::Cache;
use crate::backend::{Address, Backend, packed_bytes};
use crate::device::{Device, PackedMemory};
use crate::error::{ErrorKind, Result};
use crate::operand::{DeviceSpan, Input};

/// Keys that one tensor keeps. The one unused for longest makes room for the next.
pub(crate) const MAX_KEYS: usize = 512;
/// The last block is sent again for each new token, so blocks are short.
const BLOCK_TOKENS: usize = 16;
/// Room in a new copy beyond its length: a quarter, and at least this many tokens.
const MIN_SPARE_TOKENS: usize = 128;

/// The device's copy of one host array.
struct Mirror {
    offset: usize,
    row_bytes: usize,
    hashes: Vec<u128>,
}

struct Entry {
    memory: PackedMemory,
    capacity: usize,
    /// Latent and rope.
    mirrors: [Mirror; 2],
    last_use: u64,
}

#[derive(Default)]
pub(crate) struct RaggedCache {
    entries: HashMap<usize, Entry>,
    clock: u64,
    /// Memory of dropped entries, which cannot be freed while the device is locked.
    retired: Vec<PackedMemory>,
}

impl RaggedCache {
    /// `cache` with its rows on the device, or as it is if the device has no room for them.
    pub fn refresh<'a>(
        &mut self,
        (device, backend): (&Device, &mut dyn Backend),
        key: usize,
        cache: Cache<'a>,
    ) -> Result<Cache<'a>> {
        let (Input::Host(latent), Input::Host(rope)) = (cache.latent, cache.rope) else {
            return Ok(cache);
        };
        let row_bytes = [latent.len() / cache.tokens, rope.len() / cache.tokens];
        let fits = |entry: &Entry| {
            entry.capacity >= cache.tokens
                && entry.mirrors.each_ref().map(|mirror| mirror.row_bytes) == row_bytes
        };
        if !self.entries.get(&key).is_some_and(fits) {
            self.make_room_for(key);
            match Entry::new(device, backend, cache.tokens, row_bytes) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => return Ok(cache),
                entry => self.entries.insert(key, entry?),
            };
        }
        self.clock += 1;
        let entry = self.entries.get_mut(&key).expect("the key has just been given an entry");
        entry.last_use = self.clock;
        let start = entry.memory.address;
        let latent = entry.mirrors[0].refresh(backend, start, latent)?;
        let rope = entry.mirrors[1].refresh(backend, start, rope)?;
        Ok(Cache { latent, rope, ..cache })
    }

    /// Call with the device unlocked.
    pub fn free_retired(&mut self) {
        self.retired.clear();
    }

    fn make_room_for(&mut self, key: usize) {
        let mut victim = Some(key);
        if !self.entries.contains_key(&key) && self.entries.len() >= MAX_KEYS {
            let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.last_use);
            victim = oldest.map(|(&key, _)| key);
        }
        self.retired.extend(victim.and_then(|key| self.entries.remove(&key)).map(|old| old.memory));
    }
}

impl Entry {
    fn new(
        device: &Device,
        backend: &mut dyn Backend,
        tokens: usize,
        row_bytes: [usize; 2],
    ) -> Result<Self> {
        let capacity = tokens + (tokens / 4).max(MIN_SPARE_TOKENS);
        let rope_offset = packed_bytes(capacity * row_bytes[0]);
        let mirror = |offset, row_bytes| Mirror { offset, row_bytes, hashes: Vec::new() };
        Ok(Self {
            memory: PackedMemory::new(device, backend, rope_offset + capacity * row_bytes[1])?,
            capacity,
            mirrors: [mirror(0, row_bytes[0]), mirror(rope_offset, row_bytes[1])],
            last_use: 0,
        })
    }
}

impl Mirror {
    fn refresh<'a>(
        &mut self,
        backend: &mut dyn Backend,
        memory: Address,
        host: &[u8],
    ) -> Result<Input<'a>> {
        let (target, block_bytes) = (memory + self.offset, BLOCK_TOKENS * self.row_bytes);
        let bytes_of = |first: usize, last: usize| {
            &host[first * block_bytes..host.len().min((last + 1) * block_bytes)]
        };
        let hashes = vec![OnceLock::new(); host.len().div_ceil(block_bytes)];
        backend.share(hashes.len(), &|block| {
            hashes[block].get_or_init(|| XxHash3_128::oneshot(bytes_of(block, block)));
        });
        // Taken, so that a failed upload leaves nothing trusted.
        let known = std::mem::take(&mut self.hashes);
        let changed: Vec<_> =
            (0..hashes.len()).filter(|&block| hashes[block].get() != known.get(block)).collect();
        for run in changed.chunk_by(|a, b| a + 1 == *b) {
            backend.upload(target + run[0] * block_bytes, bytes_of(run[0], run[run.len() - 1]))?;
        }
        self.hashes = hashes.into_iter().filter_map(OnceLock::into_inner).collect();
        // SAFETY: the memory is ours while the cache is locked, and is reused in stream order.
        Ok(Input::Device(unsafe { DeviceSpan::from_raw(target.0, host.len()) }))
    }
}
