//! The committed C header must be what cbindgen writes from `src/ffi`.

use std::path::Path;

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let bindings = cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap())
        .with_src(root.join("src/ffi/mod.rs"))
        .generate()
        .unwrap();
    let path = root.join("include/coli_cuda.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        bindings.write_to_file(&path);
    }
    let mut generated = Vec::new();
    bindings.write(&mut generated);
    assert!(
        std::fs::read(path).unwrap() == generated,
        "include/coli_cuda.h is stale: run `make header`"
    );
}
