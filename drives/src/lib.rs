//! File I/O that the drive plugins share.
