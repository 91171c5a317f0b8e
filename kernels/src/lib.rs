//! CUDA work that stands in for an application.
