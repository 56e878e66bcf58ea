//! Sockets, TLS and the HTTP client that the adapters share.

pub mod abstract_socket;
pub mod dial;
pub mod http;
pub mod redirect;
pub mod tls;

/// A static glibc would load the host's name-service modules, which were built for another glibc
/// and can crash it. So names are looked up only in `/etc/hosts` and DNS, which are built in.
#[allow(unsafe_code)]
pub fn use_built_in_resolver() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both strings are static and end in NUL, and no other thread exists yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
