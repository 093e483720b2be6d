//! Generates the constants of `abi.h`, and links the layer as a sandbox's image.

#[path = "../../mma/build.rs"]
mod abi_constants;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let script = concat!("-Wl,-T,", env!("CARGO_MANIFEST_DIR"), "/layer.ld");
    for argument in ["-nostdlib", "-static", "-no-pie", "-Wl,--build-id=none,-z,norelro", script] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    println!("cargo::rerun-if-changed=layer.ld");
    abi_constants::main()
}
