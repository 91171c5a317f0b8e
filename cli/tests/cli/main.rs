//! Runs the real binary, as a user would.

mod bench;
mod check;
#[path = "../common/mod.rs"]
mod common;
mod conformance;
mod ec;
mod examples;
mod get;
mod ls_stat_rm;
mod machine;
mod maintenance;
mod manual;
mod plugins;
mod put;
mod replay;
mod sandbox;
mod store;
