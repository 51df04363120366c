//! `coli-cuda check`: every tier of a device against the CPU reference backend.

mod cases;
mod criteria;
mod fused;
mod operations;
mod routing;

use std::io::{Write, stdout};
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use coli_cuda::{BackendKind, Config, Device, Setting};

use crate::codebooks;
use crate::hardware::{DEVICE, Opened, device_count};
use cases::Case;
use criteria::{Arithmetic, same_bits};

/// Batch sizes on both sides of the points where the kernels change.
const BATCHES: [usize; 5] = [1, 4, 5, 17, 33];
const NAME_WIDTH: usize = 52;
const TIER_WIDTH: usize = 10;

pub fn run(config: &Config) -> Result<()> {
    device_count(config)?;
    let reference = Opened::reference()?;
    let tiers = Opened::every_tier(DEVICE, config)?;
    tiers.iter().chain([&reference]).try_for_each(|opened| codebooks::send(opened.device()))?;
    let mut out = stdout();
    writeln!(out, "device {DEVICE}: {}", tiers[0].device().info().name)?;
    if config.backend == BackendKind::Cpu {
        writeln!(out, "This only compares the reference with itself: no GPU kernel runs.")?;
    }
    let names: String =
        tiers.iter().map(|tier| format!("{:>TIER_WIDTH$}", tier.tier_name())).collect();
    writeln!(out, "{:NAME_WIDTH$}{names}", "relative error of the worst row")?;

    let cases = cases::all();
    let mut failed = 0;
    for case in &cases {
        let verdicts = check_case(case, reference.device(), &tiers)?;
        print_case(case, &tiers, &verdicts)?;
        failed += usize::from(verdicts.iter().any(Result::is_err));
    }
    ensure!(failed == 0, "{failed} of {} cases failed", cases.len());
    Ok(writeln!(out, "all {} cases passed", cases.len())?)
}

/// Overrides the environment, so that a case runs in its own mode and no other.
fn select(arithmetic: Arithmetic) -> coli_cuda::Result<()> {
    Setting::Limbs.set(Some(if arithmetic == Arithmetic::TwoLimbs { "2" } else { "3" }))?;
    Setting::TcInt4.set(Some(if arithmetic == Arithmetic::Int4 { "1" } else { "0" }))?;
    Setting::F16.set(Some("0"))?;
    Setting::TcMinRows.set(Some("1"))
}

/// For each tier, its worst error or its first fault.
fn check_case(case: &Case, reference: &Device, tiers: &[Opened]) -> Result<Vec<Result<f64>>> {
    select(case.arithmetic)?;
    let expected = case.compute(reference, 0..case.rows).context("the reference failed")?;
    let mut first_sound: Option<(&str, Vec<f32>)> = None;
    let verdicts = tiers.iter().map(|tier| {
        let (output, error) = check_tier(case, tier.device(), &expected)?;
        if let Some((name, first)) = &first_sound {
            ensure!(!case.fixed_bits || same_bits(&output, first), "the bits differ from {name}'s");
        }
        first_sound.get_or_insert((tier.tier_name(), output));
        Ok(error)
    });
    Ok(verdicts.collect())
}

/// Runs the whole batch and then parts of it. Returns the whole output and the worst error.
fn check_tier(case: &Case, device: &Device, expected: &[f32]) -> Result<(Vec<f32>, f64)> {
    let floats = |rows: &Range<usize>| rows.start * case.width..rows.end * case.width;
    let run = |rows: &Range<usize>| -> Result<_> {
        let label = || format!("rows {rows:?}");
        let output = case.compute(device, rows.clone()).with_context(label)?;
        let error = case.arithmetic.judge(&output, &expected[floats(rows)], case.width);
        Ok((output, error.with_context(label)?))
    };
    let (whole, mut worst) = run(&(0..case.rows))?;
    let heads = BATCHES.into_iter().filter(|&size| size < case.rows).map(|size| 0..size);
    for rows in heads.chain(std::iter::once(case.rows - 1..case.rows)) {
        let (part, error) = run(&rows)?;
        ensure!(
            !(case.fixed_bits || case.batch_invariant) || same_bits(&part, &whole[floats(&rows)]),
            "rows {rows:?} have other bits alone than in a batch of {}",
            case.rows
        );
        worst = worst.max(error);
    }
    Ok((whole, worst))
}

fn print_case(case: &Case, tiers: &[Opened], verdicts: &[Result<f64>]) -> Result<()> {
    let (mut cells, mut faults) = (String::new(), String::new());
    for (tier, verdict) in tiers.iter().zip(verdicts) {
        match verdict {
            Ok(error) => cells += &format!("{error:TIER_WIDTH$.1e}"),
            Err(fault) => {
                cells += &format!("{:>TIER_WIDTH$}", "FAILED");
                faults += &format!("\n    {}: {fault:#}", tier.tier_name());
            }
        }
    }
    let bits = if case.fixed_bits && faults.is_empty() { "  same bits" } else { "" };
    Ok(writeln!(stdout(), "{:NAME_WIDTH$}{cells}{bits}{faults}", case.name)?)
}
