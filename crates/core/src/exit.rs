//! The keeper's own exit statuses, as in `sysexits.h`.

pub const USAGE: u8 = 2;
pub const UNAVAILABLE: u8 = 69;
pub const CONFIG: u8 = 78;

/// Why the keeper stops, and with which exit status.
pub struct Exit {
    pub status: u8,
    pub cause: String,
}
