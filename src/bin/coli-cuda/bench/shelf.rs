//! The matrices that are resident in a library, kept for as long as the next case wants them.

use anyhow::Result;
use coli_cuda::Spec;

use super::abi::{Library, Weights};
use crate::data::Stock;

/// Resident matrices of one spec. Number `n` is variant `n` of the stock.
pub struct Pile<'l> {
    pub stock: Stock,
    pub weights: Vec<Weights<'l>>,
}

pub struct Shelf<'l> {
    pub library: &'l Library,
    piles: Vec<Pile<'l>>,
}

impl<'l> Shelf<'l> {
    pub fn new(library: &'l Library) -> Self {
        Self { library, piles: Vec::new() }
    }

    /// For each spec, a pile of at least the given count. Piles of other specs are freed first.
    pub fn provide<const N: usize>(
        &mut self,
        wanted: [(Spec, usize); N],
    ) -> Result<[&Pile<'l>; N]> {
        if !self.piles.iter().map(|pile| pile.stock.spec()).eq(wanted.map(|(spec, _)| spec)) {
            self.piles.clear();
            let empty = |(spec, _)| Pile { stock: Stock::new(spec), weights: Vec::new() };
            self.piles.extend(wanted.map(empty));
        }
        for (pile, (_, count)) in self.piles.iter_mut().zip(wanted) {
            for variant in pile.weights.len()..count {
                pile.weights.push(self.library.upload(pile.stock.matrix(variant))?);
            }
        }
        Ok(std::array::from_fn(|index| &self.piles[index]))
    }
}
