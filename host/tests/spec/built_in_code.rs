//! Specs built in code share the defaults and the rules of YAML.

use std::collections::HashMap;

use tutti::{Code, Profile, Spec, SpecEntry, StorageRuntime};

use crate::{BASE, assert_starts, dump_of, edited, refusal};

fn rack() -> SpecEntry {
    SpecEntry::new("rack", "shelf").set("config.bays", 1)
}

fn spec_with(resource: SpecEntry) -> Spec {
    let backend = SpecEntry::new("main", "narrow").set("resource", "rack");
    Spec::new()
        .resource(resource)
        .resolver(SpecEntry::new("names", "labels").set("scheme", "toy"))
        .datapath(SpecEntry::new("io", "cart"))
        .backend(backend.set("resolver", "names").set("datapath", "io"))
}

#[test]
fn it_equals_its_yaml() {
    assert_eq!(dump_of(Ok(spec_with(rack()))).unwrap(), dump_of(Spec::from_yaml(BASE)).unwrap());

    let rack = rack().set("config.tags", ["old"]).set("config.path", "a").set("config.tags", ["b"]);
    let text = edited(&[
        ("storage:", "accelerator: {profile: CUDA}\nruntime: {accel_id: 3}\nstorage:"),
        ("bays: 1", "bays: 1, tags: [b], path: a"),
    ]);
    let built = spec_with(rack).profile(Profile::Cuda).accel_id(3);
    assert_eq!(dump_of(Ok(built)).unwrap(), dump_of(Spec::from_yaml(&text)).unwrap());
}

#[test]
fn validation_is_enough_without_the_parser() {
    let tuple_keys = HashMap::from([((1, 2), 3)]);
    for (spec, start) in [
        (Spec::new(), "storage.backends: the list is empty"),
        (spec_with(rack()).profile(Profile::Host).accel_id(0), "runtime.accel_id: 0 names an"),
        (spec_with(rack()).builtin_plugins(false), "storage.resources[0].type: unknown resource"),
        (spec_with(SpecEntry::new("", "shelf")), "storage.resources[0].id: the text is empty"),
        (spec_with(rack().set("id", "a".repeat(256))), "storage.resources[0].id: it has 256 bytes"),
        (spec_with(rack().set("config.bays", -1)), "storage.resources[0].config.bays: found the"),
        (spec_with(rack().set("config.bay", 1)), "storage.resources[0].config: unknown key `bay`"),
        (spec_with(rack().set("config", tuple_keys)), "storage.resources[0].config: key must be"),
        (spec_with(rack()).resource(rack()), "storage.resources[1].id: `rack` is also the id"),
        (Spec::new().resolver(SpecEntry::new("a", "b")), "storage.resolvers[0]: missing key `sch"),
    ] {
        assert_starts(&refusal(spec.validate()), start);
    }
}

#[test]
fn profiles_with_no_driver_validate_but_start_nothing() {
    for profile in [Profile::Musa, Profile::Maca] {
        let spec = spec_with(rack()).profile(profile);
        assert_eq!(spec.validate().unwrap().accel_id(), 0);
        let error = StorageRuntime::new(&spec).unwrap_err();
        assert_eq!(error.code(), Code::Unsupported);
        assert_starts(error.message(), "accelerator.profile: ");
    }
}
