//! What runs on this node, and which tokens it holds.
//!
//! `observer` looks at the node and gives an `inventory`. The `verdict` on a token, the `marks`
//! that are due, the node's `health` and the doctor's `findings` are pure functions of that inventory.
//!
//! The `node` commands run as root among folders that tasks can write to. So they follow no link
//! there, send no token to a socket, and bound the size and the time of every answer.

pub mod agents;
pub mod allocations;
pub mod bare_envoys;
mod connection;
pub mod findings;
mod folder;
pub mod health;
pub mod holder;
pub mod inventory;
pub mod keepers;
mod layout;
mod lookups;
pub mod marker;
pub mod marks;
pub mod observer;
pub mod options;
pub mod place;
pub mod processes;
pub mod remedies;
mod requests;
pub mod socket;
mod spoilers;
pub mod streams;
#[cfg(test)]
mod tests;
mod unit;
pub mod verdict;
