//! Values and parsers.

pub mod address;
pub mod bootstrap;
pub mod health;
pub mod status;
pub mod text;
pub mod token;
pub mod token_file;
