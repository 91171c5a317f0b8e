//! `doctor`, `plan` and `setup`: checking and preparing the machine.

mod devices;
mod doctor;
mod needs;
mod pages;
mod plan;
mod setup;
mod topology;
mod tree;

pub(crate) use doctor::Doctor;
pub(crate) use plan::Plan;
pub(crate) use setup::Setup;
