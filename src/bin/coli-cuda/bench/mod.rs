//! `coli-cuda bench`: times the C ABI of this library, and of another one beside it.

mod abi;
mod cases;
mod chart;
mod exact;
mod measure;
mod report;
mod timing;
mod weight_cache;
mod work;

use std::fs::File;
use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coli_cuda::{BackendKind, Config};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use regex_lite::Regex;

use crate::hardware::{DEVICE, Opened, device_count};
use abi::Library;
use cases::{Case, Scale};
use measure::Bench;
use report::{Report, Row};
use weight_cache::WeightCache;

#[derive(clap::Args)]
pub struct Options {
    /// Keep only the cases whose name matches
    #[arg(long, value_name = "REGEX")]
    only: Option<Regex>,
    /// Print the names of the cases and run nothing
    #[arg(long)]
    list: bool,
    /// Time batches of 1 to 4096 rows instead of the standard cases
    #[arg(long)]
    sweep: bool,
    /// Draw time against batch size; implies --sweep
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
    /// Add recorded times to the chart
    #[arg(long, value_name = "NAME:ROWS=MICROSECONDS,...", requires = "chart")]
    points: Option<chart::Recorded>,
    /// Also time another library that has this ABI
    #[arg(long, value_name = "OTHER.so")]
    against: Option<PathBuf>,
    /// Print the results as JSON, and the table on stderr
    #[arg(long)]
    json: bool,
    /// Shrink every shape, for a quick run on the CPU backend
    #[arg(long)]
    small: bool,
}

pub fn run(config: &Config, options: &Options) -> Result<()> {
    let scale = if options.small { Scale::SMALL } else { Scale::FULL };
    let sweep = options.sweep || options.chart.is_some();
    let mut cases = if sweep { scale.sweep() } else { scale.standard() };
    cases.retain(|case| options.only.as_ref().is_none_or(|only| only.is_match(&case.name)));
    ensure!(!cases.is_empty(), "no case matches --only; --list prints the names");
    if options.list {
        return Ok(cases.iter().try_for_each(|case| writeln!(stdout(), "{}", case.name))?);
    }

    device_count(config)?;
    if config.backend == BackendKind::Cpu && !options.small {
        eprintln!("coli-cuda: the CPU backend is very slow at these shapes; try --small");
    }
    let (report, libraries) = open(config, options.against.as_deref())?;
    // Created first, so that a bad path does not cost a whole run.
    let create = |path: &Path| {
        File::create(path).with_context(|| format!("cannot write {}", path.display()))
    };
    let chart = options.chart.as_deref().map(create).transpose()?;

    let table: &mut dyn Write = if options.json { &mut stderr() } else { &mut stdout() };
    let bench = Bench::new(scale, scale.budget(sweep))?;
    let rows = measure_all(bench, &cases, &libraries, &report, table)?;
    if let Some(mut file) = chart {
        file.write_all(chart::draw(&report, &rows, options.points.as_ref()).as_bytes())
            .context("cannot write the chart")?;
    }
    if options.json {
        writeln!(stdout(), "{:#}", report.json(&rows))?;
    }
    let failed = rows.iter().filter(|row| row.ours.is_err()).count();
    ensure!(failed == 0, "{failed} of {} cases failed", rows.len());
    Ok(())
}

/// Measures the ceilings, and opens our library and then the other one, if any.
fn open<'a>(config: &Config, against: Option<&'a Path>) -> Result<(Report<'a>, Vec<Library>)> {
    // This stays open until the libraries are, so that the GPU's context is created only once.
    let opened = Opened::new(DEVICE, config)?;
    let report = Report {
        device: opened.device().info().name.clone(),
        tier: opened.tier_name(),
        ceilings: opened.device().measure_roofline()?,
        against,
    };
    let mut libraries = vec![Library::linked()?];
    if let Some(path) = against {
        libraries
            .push(Library::load(path).with_context(|| format!("cannot use {}", path.display()))?);
    }
    Ok((report, libraries))
}

/// Prints each row as soon as it is known, so that a crash in a library loses no earlier one.
fn measure_all<'a>(
    mut bench: Bench,
    cases: &'a [Case],
    libraries: &[Library],
    report: &Report,
    table: &mut dyn Write,
) -> Result<Vec<Row<'a>>> {
    writeln!(table, "{}", report.heading())?;
    let progress = ProgressBar::new(cases.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?)
        .with_finish(ProgressFinish::AndClear);
    let mut weight_caches: Vec<_> = libraries.iter().map(WeightCache::new).collect();
    let mut rows = Vec::new();
    for case in cases {
        progress.set_message(case.name.clone());
        let ours = bench.measure(case, &mut weight_caches[0]);
        let other = weight_caches.get_mut(1).map(|weight_cache| bench.measure(case, weight_cache));
        let row = Row { case, ours, other };
        progress.suspend(|| writeln!(table, "{}", report.line(&row)))?;
        progress.inc(1);
        rows.push(row);
    }
    Ok(rows)
}
