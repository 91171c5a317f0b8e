//! `libtutti_plugin_local_nvme.so`.

tutti_sdk::export_plugin!(tutti_local_nvme::plugin);
