//! `libtutti_plugin_s3.so`.

tutti_sdk::export_plugin!(tutti_s3::plugin);
