//! Every built-in back end passes the test that plugins must.

use einstream_backend::{Registry, self_test};

#[test]
fn built_in_back_ends_agree_with_the_scalar_kernels() {
    let backends: Vec<_> = Registry { folders: &[] }.available().collect();
    assert!(backends[0].name() == "neon" || !cfg!(target_arch = "aarch64"));
    for backend in backends {
        assert_eq!(self_test(backend), Ok(()), "{}", backend.name());
    }
}
