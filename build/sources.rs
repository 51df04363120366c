//! Reads what the CUDA and the Rust side share, and declares each to the other.
//!
//! - `src/backend/cuda/params` becomes `params.h`.
//! - The `KERNEL` lines in `kernels/`, and the rows of `kernels/formats/list.h`, become `kernels.rs`.

use std::path::{Path, PathBuf};
use std::{fs, io};

pub const PARAMS: &str = "src/backend/cuda/params";
const FORMAT_LIST: &str = "kernels/formats/list.h";
/// Each of these folders is one translation unit, `<folder>/<folder>.cu`.
const FAMILIES: [&str; 4] = ["attention", "gemm", "moe", "ops"];
/// The translation unit that is compiled once for each weight format.
const FORMAT_UNIT: &str = "kernels/formats/instances.cu";

/// A translation unit, and the fatbin that is made from it.
pub struct Module {
    pub name: String,
    pub source: String,
    pub defines: Vec<String>,
}

impl Module {
    pub fn fatbin(&self, out: &Path) -> PathBuf {
        out.join(format!("{}.fatbin", self.name))
    }
}

/// The files of a folder as one text, in an order that is the same everywhere.
fn folder_text(folder: &str, extensions: &[&str]) -> io::Result<String> {
    let mut files =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| extensions.iter().any(|wanted| file.extension() == Some(wanted.as_ref())));
    files.sort();
    files.iter().map(fs::read_to_string).collect()
}

/// The first `N` arguments of each use of a macro that starts a line with `opening`.
fn macro_uses<'a, const N: usize>(text: &'a str, opening: &str) -> Vec<[&'a str; N]> {
    let arguments = |rest: &'a str| {
        let mut arguments = rest.split([',', ')']).map(str::trim);
        [(); N].map(|()| arguments.next().expect("the macro has enough arguments"))
    };
    text.split(&format!("\n{opening}")).skip(1).map(arguments).collect()
}

/// Writes `kernels.rs`, and returns the modules in the order that it lists them.
pub fn declare(out: &Path) -> io::Result<Vec<Module>> {
    let (mut modules, mut entries, mut rust) = (Vec::new(), Vec::new(), String::new());
    let mut declare_kernels = |text: &str, kind: &str, first: usize| {
        let mut list = Vec::new();
        let uses = ["KERNEL(", "CLUSTER_KERNEL("].map(|opening| macro_uses(text, opening));
        for [name, params, threads, shared] in uses.concat() {
            let (constant, index) = (name.to_uppercase(), first + list.len());
            rust += &format!(
                "pub const {constant}: {kind}<{params}> = {kind}::new({index}, {threads}, {shared});\n"
            );
            list.push(format!("(c\"{name}\", {shared})"));
        }
        (list.len(), format!("&[{}]", list.join(", ")))
    };
    let mut count = 0;
    for family in FAMILIES {
        let text = folder_text(&format!("kernels/{family}"), &["cu", "cuh"])?;
        let (added, list) = declare_kernels(&text, "Kernel", count);
        let source = format!("kernels/{family}/{family}.cu");
        modules.push(Module { name: family.into(), source, defines: Vec::new() });
        entries.push(list);
        count += added;
    }
    let (per_format, list) =
        declare_kernels(&fs::read_to_string(FORMAT_UNIT)?, "FormatKernel", count);
    rust += &format!("const KERNELS_PER_FORMAT: usize = {per_format};\n");

    let (mut variants, mut rows) = (String::new(), String::new());
    for [
        name,
        header,
        kernels,
        wgmma,
        bits,
        group_cols,
        scale_bytes,
        sub_scale_bits,
        offset_cols,
    ] in macro_uses(&fs::read_to_string(FORMAT_LIST)?, "FORMAT(")
    {
        let defines = vec![
            format!("-DTHIS_FORMAT={name}"),
            format!("-DFORMAT_HEADER=\"formats/{header}.cuh\""),
            format!("-DKERNELS_{}", kernels.to_uppercase()),
            format!("-DWGMMA_LOOP_{}", wgmma.to_uppercase()),
        ];
        modules.push(Module { name: name.into(), source: FORMAT_UNIT.into(), defines });
        entries.push(list.clone());
        variants += &format!("{name}, ");
        rows += &format!(
            "Resident {{ coding: Coding::{name}, kernels: GemmKernels::{kernels}, \
             wgmma: WgmmaLoop::{wgmma}, bits: {bits}, \
             group_cols: {group_cols}, scale_bytes: {scale_bytes}, \
             sub_scale_bits: {sub_scale_bits}, offset_cols: {offset_cols} }},\n"
        );
    }
    rust += "/// A resident format: a row of `kernels/formats/list.h`.\n";
    rust += "#[derive(Clone, Copy, Debug, PartialEq)]\n#[allow(non_camel_case_types)]\n";
    rust +=
        &format!("pub enum Coding {{ {variants}}}\nconst RESIDENTS: &[Resident] = &[\n{rows}];\n");
    rust += "pub static MODULES: &[Module] = &[\n";
    for (module, kernels) in modules.iter().zip(entries) {
        let image = format!("&Aligned(*include_bytes!({:?}))", module.fatbin(out));
        rust += &format!("Module {{ image: {image}, kernels: {kernels} }},\n");
    }
    fs::write(out.join("kernels.rs"), rust + "];\n")?;
    Ok(modules)
}

/// Writes `entries.rs`, given what `nvcc::entries` finds for each module.
pub fn declare_entries(modules: &[Vec<(u32, Vec<String>)>], out: &Path) -> io::Result<()> {
    let of_arch = |(arch, names): &(u32, Vec<String>)| format!("({arch}, &{names:?}), ");
    let of_module =
        |archs: &Vec<_>| format!("&[{}],\n", archs.iter().map(of_arch).collect::<String>());
    fs::write(
        out.join("entries.rs"),
        format!("&[{}]", modules.iter().map(of_module).collect::<String>()),
    )
}

/// The file keeps its time if its content is the same, so that no module is compiled for nothing.
pub fn write_params_header(out: &Path) -> io::Result<()> {
    let mut config = cbindgen::Config {
        pragma_once: true,
        no_includes: true,
        sys_includes: vec!["stdint.h".into()],
        ..Default::default()
    };
    config.constant.allow_constexpr = true;
    // No function uses the parameter blocks, so cbindgen must be told their names.
    let source = folder_text(PARAMS, &["rs"])?;
    let structs = source.lines().filter_map(|line| line.strip_prefix("pub struct "));
    config.export.include = structs.map(|rest| rest.trim_end_matches([' ', '{']).into()).collect();
    config.export.include.push("WgmmaLoop".into());
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(Path::new(PARAMS).join("mod.rs"))
        .generate()
        .map_err(io::Error::other)?
        .write_to_file(out.join("params.h"));
    Ok(())
}
