//! The `coli-cuda` command, run as a user runs it, on the CPU backend.

#![cfg(feature = "cli")]

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    /// Stdout, after checking the exit status.
    fn exits(&self, status: i32) -> &str {
        assert_eq!(self.status, Some(status), "{}{}", self.stdout, self.stderr);
        &self.stdout
    }

    fn cases(&self, status: i32) -> Vec<Value> {
        let report: Value = serde_json::from_str(self.exits(status)).unwrap();
        report["cases"].as_array().unwrap().clone()
    }
}

fn run_with(settings: &[(&str, &str)], args: &[&str]) -> Outcome {
    let output = Command::new(env!("CARGO_BIN_EXE_coli-cuda"))
        .env_clear()
        .env("COLI_CUDA_BACKEND", "cpu")
        .envs(settings.iter().copied())
        .args(args)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome {
        status: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

fn run(args: &[&str]) -> Outcome {
    run_with(&[], args)
}

fn bench(args: &[&str]) -> Outcome {
    run(&[&["bench", "--small"], args].concat())
}

fn scratch(name: &str) -> String {
    format!("{}/command-{name}", env!("CARGO_TARGET_TMPDIR"))
}

/// Cargo builds the shared library beside the test programs.
fn our_library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libcoli_cuda.so")
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is missing from:\n{text}");
}

#[test]
fn info_names_the_version_and_the_device() {
    let info = run(&["info"]);
    assert_has(info.exits(0), concat!("coli-cuda ", env!("CARGO_PKG_VERSION")));
    assert_has(&info.stdout, "device 0: CPU reference backend");
}

#[test]
fn without_a_gpu_info_says_so_and_the_others_skip() {
    let hidden = [("COLI_CUDA_BACKEND", "cuda"), ("CUDA_VISIBLE_DEVICES", "-1")];
    assert_has(run_with(&hidden, &["info"]).exits(0), "no GPU: ");
    for command in ["check", "bench"] {
        let outcome = run_with(&hidden, &[command]);
        assert_eq!(outcome.exits(77), "");
        assert_has(&outcome.stderr, "no GPU: ");
    }
}

#[test]
fn check_covers_every_operation_and_admits_that_no_kernel_ran() {
    let check = run(&["check"]);
    for part in ["compares the reference with itself", "same bits", "two limbs", "int4", "passed"] {
        assert_has(check.exits(0), part);
    }
    for operation in ["matmul q4g23", "expert f32", "group mixed", "moe q4", "attention q4 H=64"] {
        assert_has(&check.stdout, operation);
    }
    for operation in ["matmul e8", "group fp8", "softmax", "topk", "pipe_attention", "delta layer"]
    {
        assert_has(&check.stdout, operation);
    }
}

#[test]
fn bench_reports_every_listed_case_accurately_for_both_libraries() {
    let outcome = bench(&["--json", "--against", our_library().to_str().unwrap()]);
    let cases = outcome.cases(0);
    let names: Vec<_> = cases.iter().map(|case| case["name"].as_str().unwrap()).collect();
    assert_eq!(names, bench(&["--list"]).exits(0).lines().collect::<Vec<_>>());
    for (case, name) in cases.iter().zip(names) {
        assert_has(&outcome.stderr, name);
        for side in [&case["ours"], &case["other"]] {
            assert!(side["us"].as_f64().is_some_and(|us| us > 0.0), "{case}");
            let error = side["error"].as_f64();
            if ["matmul", "gguf", "outliers", "expert ", "group ", "moe", "route"]
                .iter()
                .any(|gemm| name.contains(gemm))
            {
                assert!(error.is_some_and(|error| error > 0.0 && error < 1e-6), "{case}");
            } else {
                // This backend is its own reference, so only a wrong call could differ.
                let has_output = !name.starts_with("upload") && !name.starts_with("overhead");
                assert_eq!(error, has_output.then_some(0.0), "{case}");
            }
        }
    }
}

#[test]
fn only_selects_the_rows_of_the_table() {
    let outcome = bench(&["--only", "^matmul q[28] "]);
    let lines: Vec<_> = outcome.exits(0).lines().collect();
    assert_eq!(lines.len(), 4, "{lines:?}");
    for (line, part) in lines.iter().zip(["CPU", "GB/s", "matmul q8 S=1", "matmul q2 S=1"]) {
        assert_has(line, part);
    }
}

#[test]
fn bench_sees_the_error_of_a_lossy_mode() {
    let args = ["bench", "--small", "--json", "--only", "^expert q4 S=1$"];
    let cases = run_with(&[("COLI_CUDA_LIMBS", "2")], &args).cases(0);
    let error = cases[0]["ours"]["error"].as_f64().unwrap();
    assert!((1e-5..1e-3).contains(&error), "{error}");
}

#[test]
fn a_refusal_by_our_library_is_shown_and_fails_the_run() {
    let args = ["bench", "--small", "--json", "--only", "^matmul q8"];
    let cases = run_with(&[("COLI_GPU_FAIL_AFTER", "0")], &args).cases(1);
    assert_has(cases[0]["ours"]["failure"].as_str().unwrap(), "COLI_GPU_FAIL_AFTER");
}

#[test]
fn a_partial_library_is_reported_row_by_row() {
    // Its upload goes through one of its own exports, which must not bind to ours.
    const SOURCE: &str = "
        int coli_cuda_init(void) { return 1; }
        int coli_cuda_device_count(void) { return 42; }
        int coli_cuda_tensor_upload(void) { return coli_cuda_device_count() == 42; }
        int coli_cuda_matmul(void) { return 1; }
        int coli_cuda_expert_mlp(void) { return 0; }
        void *coli_cuda_pipe_alloc(int device, unsigned long n) { return __builtin_malloc(n); }
        int coli_cuda_pipe_upload(void) { return 1; }
        int coli_cuda_pipe_sync(void) { return 1; }
        int coli_cuda_pipe_scale(void) { return 1; }
        int coli_cuda_pipe_download(int device, void *from, void *to, unsigned long n) {
            return __builtin_memset(to, 0, n) != 0;
        }";
    let (source, library) = (scratch("partial.c"), scratch("partial.so"));
    std::fs::write(&source, SOURCE).unwrap();
    let compiler = Command::new("cc").args(["-shared", "-fPIC", "-o", &library, &source]).status();
    assert!(compiler.unwrap().success());

    let outcome = bench(&["--against", &library, "--only", "^(matmul|expert|moe) q4 S=1$"]);
    assert_has(outcome.exits(0), "other wrong: 192 outputs are unwritten");
    assert_has(&outcome.stdout, "other refused: coli_cuda_expert_mlp");
    assert_has(&outcome.stdout, "other lacks coli_cuda_moe");
    let zeros = bench(&["--against", &library, "--json", "--only", "^resident scale"]).cases(0);
    assert_eq!(zeros[0]["other"]["error"], 1.0);
}

#[test]
fn recorded_times_join_the_chart_as_dots() {
    let path = scratch("dots.svg");
    bench(&["--only", "q4_k S=[12]$", "--chart", &path, "--points", "peer:1=19.5,8=70"]).exits(0);
    let svg = std::fs::read_to_string(&path).unwrap();
    assert!(svg.contains(">peer<"));
    assert_eq!(svg.matches("stroke-linecap").count(), 3, "two dots, and one in the legend");
    bench(&["--chart", &path, "--points", "peer:0=1"]).exits(2);
}

#[test]
fn the_chart_has_a_point_for_every_case_of_the_sweep() {
    let path = scratch("sweep.svg");
    let cases = bench(&["--json", "--chart", &path]).cases(0);
    assert_eq!(cases.len(), bench(&["--sweep", "--list"]).exits(0).lines().count());
    let svg = std::fs::read_to_string(&path).unwrap();
    assert!(svg.starts_with("<svg ") && svg.ends_with("</svg>\n") && !svg.contains("NaN"), "{svg}");
    for series in ["resident matmul q4<", "resident matmul q4g64<", "resident moe q4<"] {
        assert_has(&svg, series);
    }
    let points = svg.lines().map(|line| line.matches(',').count());
    assert_eq!(points.filter(|&count| count > 2).sum::<usize>(), cases.len());
}

#[test]
fn bad_arguments_are_named_before_anything_is_timed() {
    let (missing, text) = (scratch("missing/file"), scratch("text.so"));
    std::fs::write(&text, "not a library").unwrap();
    for (args, status, message) in [
        (["--against", &missing], 1, missing.as_str()),
        (["--against", &text], 1, &text),
        (["--chart", &missing], 1, &missing),
        (["--only", "nothing"], 1, "no case matches"),
        (["--only", "("], 2, "--only"),
    ] {
        let outcome = bench(&args);
        assert_eq!(outcome.exits(status), "");
        assert_has(&outcome.stderr, message);
    }
}
