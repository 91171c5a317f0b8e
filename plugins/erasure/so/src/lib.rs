//! `libtutti_plugin_erasure.so`.

tutti_sdk::export_plugin!(tutti_erasure::plugin);
