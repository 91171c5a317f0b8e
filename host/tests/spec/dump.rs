//! The effective spec.

use tutti::Spec;

use crate::{BASE, dump_of, edited};

#[test]
fn every_field_is_listed_in_order_with_its_default() {
    let text = edited(&[("narrow", "wide"), ("{bays: 1}", "{tags: [b, a], bays: 2}")]);
    let expected = r#"accelerator.profile = "HOST"
runtime.accel_id = -1
storage.resources[0].id = "rack"
storage.resources[0].type = "shelf"
storage.resources[0].config.bays = 2
storage.resources[0].config.tags = ["b", "a"]
storage.resolvers[0].id = "names"
storage.resolvers[0].type = "labels"
storage.resolvers[0].scheme = "toy"
storage.datapaths[0].id = "io"
storage.datapaths[0].type = "cart"
storage.datapaths[0].config.wheels = 0
storage.datapaths[0].config.bell = false
storage.backends[0].id = "main"
storage.backends[0].contract = "wide"
storage.backends[0].resolver = "names"
storage.backends[0].datapath = "io"
storage.backends[0].resource = "rack"
storage.backends[0].config.unit = 4096
"#;
    assert_eq!(dump_of(Spec::from_yaml(&text)).unwrap(), expected);
}

#[test]
fn text_stays_on_its_line() {
    let dump = dump_of(Spec::from_yaml(&edited(&[("main", r#""a\\\"\n\r\t\x01\x7f'é""#)])));
    let line = r#"storage.backends[0].id = "a\\\"\n\r\t\x01\x7f'é""#;
    assert!(dump.unwrap().lines().any(|found| found == line));
}

#[test]
fn json_has_the_same_paths_in_the_same_order() {
    let spec = Spec::from_yaml(BASE).unwrap().validate().unwrap();
    let json = serde_json::to_value(&spec).unwrap();
    let lines = json.as_object().unwrap().iter().map(|(path, value)| format!("{path} = {value}\n"));
    assert_eq!(lines.collect::<String>(), spec.to_string());
}

#[test]
fn a_key_with_no_effect_is_noted() {
    let spec = Spec::from_yaml(&edited(&[("cart", "cart, config: {bell: true}")])).unwrap();
    let notes = spec.validate().unwrap().notes().to_vec();
    assert_eq!(notes.last().unwrap(), "storage.datapaths[0].config.bell: it has no effect");
}
