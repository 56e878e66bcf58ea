//! What runs on this node, and which tokens it holds.
//!
//! `observer` looks at the node and gives an `inventory`. The `verdict` on a token, the `marks`
//! that are due, the node's `health` and the doctor's `findings` are pure functions of that inventory.
//!
//! The `node` commands run as root among folders that tasks can write to. So they follow no link
//! there, send no token to a socket, and bound the size and the time of every answer.

#![cfg_attr(not(test), deny(clippy::unwrap_used))]

mod agents;
mod allocations;
mod bare_envoys;
pub mod cli;
pub mod commands;
mod connection;
pub mod data_dir;
mod findings;
mod folder;
mod health;
mod holder;
mod inventory;
mod keepers;
mod layout;
mod listing;
mod lookups;
mod marker;
mod marks;
mod observer;
mod options;
mod origin;
mod place;
mod processes;
mod remedies;
mod requests;
mod socket;
mod spoilers;
mod streams;
#[cfg(test)]
mod tests;
mod unit;
mod verdict;
