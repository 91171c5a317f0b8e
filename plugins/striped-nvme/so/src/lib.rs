//! `libtutti_plugin_striped_nvme.so`.

tutti_sdk::export_plugin!(tutti_striped_nvme::plugin);
