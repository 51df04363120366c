//! Compiles `kernels/` into one fatbin, which the library embeds.
//!
//! nvcc is looked for in `$NVCC`, `$CUDA_HOME/bin`, `PATH`, `/usr/local/cuda/bin` and the folder that
//! `make` fetches it into. `COLI_CUDA_ARCHS` replaces the list of architectures, as in `86,90a`.
//! Without nvcc, or with `COLI_CUDA_ARCHS=none`, the library has only its CPU backend.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// nvcc 13 has dropped the first three.
const DEFAULT_ARCHS: [&str; 10] = ["60", "61", "70", "75", "80", "86", "89", "90a", "100", "120"];
/// PTX for GPUs without machine code targets this: the oldest with every `mma.sync` kernel.
const PTX_ARCH: u32 = 80;
const PARAMS: &str = "src/backend/cuda/params";
const FETCHED_NVCC: &str = ".cuda/nvidia/cu13/bin/nvcc";

fn main() {
    for path in ["kernels", PARAMS] {
        println!("cargo:rerun-if-changed={path}");
    }
    for variable in ["NVCC", "CUDA_HOME", "COLI_CUDA_ARCHS", "NVCC_APPEND_FLAGS"] {
        println!("cargo:rerun-if-env-changed={variable}");
    }
    if env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        // Copy threads and thread-local destructors outlive a `dlclose`.
        println!("cargo:rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }

    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let fatbin = out.join("kernels.fatbin");
    std::fs::write(&fatbin, []).expect("OUT_DIR is writable");
    let requested = env::var("COLI_CUDA_ARCHS").ok().filter(|list| !list.is_empty());
    let archs = match find_nvcc().filter(|_| requested.as_deref() != Some("none")) {
        Some(nvcc) => {
            let archs = match &requested {
                Some(list) => {
                    list.split(',').map(|arch| arch.trim().trim_start_matches("sm_")).collect()
                }
                None => known_archs(&nvcc),
            };
            write_params_header(&out);
            compile(&nvcc, &archs, &out, &fatbin);
            archs
        }
        None => {
            println!("cargo:warning=NO GPU KERNELS: nvcc was not found, or COLI_CUDA_ARCHS=none.");
            println!(
                "cargo:warning=This library runs only with COLI_CUDA_BACKEND=cpu. `make` fetches nvcc."
            );
            Vec::new()
        }
    };
    println!("cargo:rustc-env=COLI_CUDA_BUILT_ARCHS={}", archs.join(", "));
}

fn find_nvcc() -> Option<PathBuf> {
    if let Some(chosen) = env::var_os("NVCC").filter(|path| !path.is_empty()) {
        return Some(chosen.into());
    }
    let home = env::var_os("CUDA_HOME").map(|home| Path::new(&home).join("bin/nvcc"));
    let usual = ["nvcc", "/usr/local/cuda/bin/nvcc", FETCHED_NVCC].map(PathBuf::from);
    home.into_iter().chain(usual).find(|nvcc| Command::new(nvcc).arg("--version").output().is_ok())
}

fn arch_number(arch: &str) -> u32 {
    let digits = arch.trim_end_matches(char::is_alphabetic);
    digits.parse().unwrap_or_else(|_| panic!("COLI_CUDA_ARCHS: {arch:?} is not an architecture"))
}

/// The default architectures that this nvcc can compile for.
fn known_archs(nvcc: &Path) -> Vec<&'static str> {
    let output = Command::new(nvcc).arg("--list-gpu-code").output();
    let listed =
        output.unwrap_or_else(|error| panic!("cannot run {}: {error}", nvcc.display())).stdout;
    let listed = String::from_utf8_lossy(&listed);
    let knows =
        |arch: &&str| listed.lines().any(|line| line == format!("sm_{}", arch_number(arch)));
    DEFAULT_ARCHS.into_iter().filter(knows).collect()
}

/// The Rust files of the kernel parameters as one text, in an order that is the same everywhere.
fn params_source() -> std::io::Result<String> {
    let entries = std::fs::read_dir(PARAMS)?.map(|entry| Ok(entry?.path()));
    let mut files = entries.collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "rs"));
    files.sort();
    files.iter().map(std::fs::read_to_string).collect()
}

fn write_params_header(out: &Path) {
    let mut config = cbindgen::Config {
        pragma_once: true,
        no_includes: true,
        sys_includes: vec!["stdint.h".into()],
        ..Default::default()
    };
    config.constant.allow_constexpr = true;
    // No function uses the parameter blocks, so cbindgen must be told their names.
    let source = params_source().expect("the kernel parameters are readable");
    let structs = source.lines().filter_map(|line| line.strip_prefix("pub struct "));
    config.export.include = structs.map(|rest| rest.trim_end_matches([' ', '{']).into()).collect();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(Path::new(PARAMS).join("mod.rs"))
        .generate()
        .expect("cbindgen can read the kernel parameters")
        .write_to_file(out.join("params.h"));
}

fn compile(nvcc: &Path, archs: &[&str], out: &Path, fatbin: &Path) {
    let numbers = archs.iter().map(|arch| arch_number(arch));
    let ptx = numbers.max().expect("at least one architecture").min(PTX_ARCH);
    let status = Command::new(nvcc)
        .args([
            "-fatbin",
            "-std=c++17",
            "-O3",
            "-Xfatbin=-compress-all",
            "-Wno-deprecated-gpu-targets",
        ])
        .args(["--threads", &env::var("NUM_JOBS").unwrap_or_else(|_| "1".into())])
        .args(archs.iter().map(|arch| format!("-gencode=arch=compute_{arch},code=sm_{arch}")))
        .arg(format!("-gencode=arch=compute_{ptx},code=compute_{ptx}"))
        .arg("-I")
        .arg(out)
        .arg("-o")
        .arg(fatbin)
        .arg("kernels/library.cu")
        .status()
        .unwrap_or_else(|error| panic!("cannot run {}: {error}", nvcc.display()));
    assert!(status.success(), "nvcc failed. COLI_CUDA_ARCHS=none builds without GPU kernels.");
}
