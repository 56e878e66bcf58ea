//! libFuzzer, on the target that `FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<keeper_fuzz::Target> = LazyLock::new(|| {
    keeper_fuzz::target(&std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET names a target"))
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
