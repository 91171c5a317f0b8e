//! `libtutti_plugin_memfs.so`.

tutti_sdk::export_plugin!(tutti_memfs::plugin);
