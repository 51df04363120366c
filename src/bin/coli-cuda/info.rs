//! `coli-cuda info`.

use std::io::{Write, stdout};

use anyhow::Result;
use coli_cuda::Config;

use crate::hardware::{NoGpu, Opened, device_count};

pub fn run(config: &Config) -> Result<()> {
    writeln!(stdout(), "coli-cuda {}", env!("CARGO_PKG_VERSION"))?;
    match device_count(config) {
        Err(error) if error.is::<NoGpu>() => Ok(writeln!(stdout(), "{error}")?),
        count => (0..count? as i32).try_for_each(|ordinal| describe(ordinal, config)),
    }
}

fn describe(ordinal: i32, config: &Config) -> Result<()> {
    let chosen = Opened::new(ordinal, config)?;
    let (info, memory) = (chosen.device().info(), chosen.device().mem_info()?);
    let (total, free) = (memory.total as f64 / 1e9, memory.free as f64 / 1e9);
    let mut out = stdout();
    writeln!(out, "device {ordinal}: {}", info.name)?;
    writeln!(out, "  memory:             {total:.1} GB, {free:.1} GB free")?;
    if info.tier.is_some() {
        writeln!(out, "  compute capability: {}.{}", info.capability.0, info.capability.1)?;
        writeln!(out, "  multiprocessors:    {}", info.multiprocessors)?;
    }
    writeln!(out, "  chosen tier:        {}", chosen.tier_name())?;
    let tiers = Opened::every_tier(ordinal, config)?;
    let names: Vec<_> = tiers.iter().map(Opened::tier_name).collect();
    Ok(writeln!(out, "  runnable tiers:     {}", names.join(", "))?)
}
