//! Each rule of validation, and the order in which they apply.

use tutti::{Code, Spec};

use crate::{BASE, Edit, assert_starts, dump_of, edited, refusal};

#[track_caller]
fn refused(edits: &[Edit<'_>], start: &str) {
    let spec = Spec::from_yaml(&edited(edits)).unwrap();
    assert_starts(&refusal(spec.validate()), start);
}

/// Edits that give each list a second entry, which together are a second valid backend.
const SECOND: [Edit<'_>; 4] = [
    ("  resolvers:", "    - {id: rack2, type: shelf, config: {bays: 2}}\n  resolvers:"),
    ("  datapaths:", "    - {id: names2, type: labels, scheme: toy+b}\n  datapaths:"),
    ("  backends:", "    - {id: io2, type: cart}\n  backends:"),
    (
        "datapath: io}\n",
        "datapath: io}
    - {id: main2, contract: wide, resource: rack2, resolver: names2, datapath: io2}\n",
    ),
];

#[track_caller]
fn refused_with_two(edits: &[Edit<'_>], start: &str) {
    refused(&[&SECOND, edits].concat(), start);
}

#[test]
fn the_first_broken_rule_is_the_one_reported() {
    let third = "    - {id: rack3, type: shelf, config: {bays: 1}}
    - {id: rack3, type: shelf, config: {bays: 1}}\n  resolvers:";
    let faults: [(Edit<'_>, &str); 12] = [
        (("storage:", "accelerator: {profile: TPU}\nstorage:"), "accelerator.profile: "),
        (("storage:", "runtime: {accel_id: -2}\nstorage:"), "runtime.accel_id: "),
        (("bays: 1", "bays: 0"), "storage.resources[0].config.bays: "),
        (("scheme: toy}", "scheme: toy, config: {a: 1}}"), "storage.resolvers[0].config: "),
        (("id: io, type: cart", "id: io, type: cat"), "storage.datapaths[0].type: "),
        (("  resolvers:", third), "storage.resources[3].id: "),
        (("resolver: names2", "resolver: nomes2"), "storage.backends[1].resolver: "),
        (("narrow", "narow"), "storage.backends[0].contract: "),
        (("wide,", "wide, config: {unit: 3},"), "storage.backends[1].config.unit: "),
        (("toy+b", "toy+B"), "storage.resolvers[1].scheme: "),
        (("datapath: io2", "datapath: io"), "storage.backends[1].datapath: `io` already serves"),
        (("  backends:", "    - {id: idle, type: cart}\n  backends:"), "storage.datapaths[2]: no "),
    ];
    for (first, (_, start)) in faults.iter().enumerate() {
        let edits: Vec<_> = faults[first..].iter().map(|fault| fault.0).collect();
        refused_with_two(&edits, start);
    }
    dump_of(Spec::from_yaml(&edited(&SECOND))).unwrap();
}

#[test]
fn the_profile_and_the_accelerator_agree() {
    let dump = |head: &str| dump_of(Spec::from_yaml(&format!("{head}\n{BASE}")));
    for (head, profile, id) in [
        ("", "HOST", -1),
        ("accelerator:\nruntime:", "HOST", -1),
        ("accelerator: {profile: host}\nruntime: {accel_id: -1}", "HOST", -1),
        ("accelerator: {profile: Cuda}", "CUDA", 0),
        ("runtime: {accel_id: -1}", "HOST", -1),
        ("runtime: {accel_id: 0}", "CUDA", 0),
        ("accelerator:\nruntime: {accel_id: 3}", "CUDA", 3),
        ("accelerator: {profile: MUSA}\nruntime: {accel_id: 7}", "MUSA", 7),
        ("accelerator: {profile: maca}", "MACA", 0),
    ] {
        let start = format!("accelerator.profile = \"{profile}\"\nruntime.accel_id = {id}\n");
        assert!(dump(head).unwrap().starts_with(&start), "{head}");
    }
    for (head, start) in [
        ("accelerator: {profile: CUDDA}", "accelerator.profile: unknown value `CUDDA`; did you m"),
        ("accelerator: {profile: ''}", "accelerator.profile: unknown value ``; use one of `HOST`"),
        ("runtime: {accel_id: -2}", "runtime.accel_id: -2 is below -1"),
        (
            "accelerator: {profile: HOST}\nruntime: {accel_id: 0}",
            "runtime.accel_id: 0 names an acc",
        ),
        ("accelerator: {profile: CUDA}\nruntime: {accel_id: -1}", "runtime.accel_id: -1 means no"),
    ] {
        assert_starts(&refusal(dump(head)), start);
    }
}

#[test]
fn an_unknown_type_gets_the_nearest_one_or_where_plugins_go() {
    for (old, new, place, noun) in [
        ("shelf", "shlef", "resources[0].type", "resource type"),
        ("labels", "Labels", "resolvers[0].type", "resolver type"),
        ("cart", "carts", "datapaths[0].type", "datapath type"),
        ("narrow", "narow", "backends[0].contract", "contract"),
    ] {
        let start = format!("storage.{place}: unknown {noun} `{new}`; did you mean `{old}`?");
        refused(&[(old, new)], &start);
    }
    let message = refusal(dump_of(Spec::from_yaml(&edited(&[("shelf", "tape-library")]))));
    assert!(message.contains("`shelf`") && message.contains("TUTTI_PLUGIN_PATH"), "{message}");
}

#[test]
fn built_ins_can_be_turned_off() {
    let edit = ("storage:", "plugins: {builtin: false}\nstorage:");
    refused(&[edit], "storage.resources[0].type: unknown resource type `shelf`");
}

#[test]
fn a_type_that_two_plugins_offer_names_both_and_leaves_other_types_usable() {
    let conflict = "the datapath type `disputed` is offered by both `rival` (built-in) and `toy` \
                    (built-in); remove one of them";
    refused(&[("cart", "disputed")], &format!("storage.datapaths[0].type: {conflict}"));
    let spec = Spec::from_yaml(BASE).unwrap();
    assert_eq!(spec.plugins().conflicts, [conflict]);
    let used = spec.validate().unwrap().plugins().to_vec();
    let used = used.iter().map(|one| (&*one.name, &*one.version));
    assert_eq!(used.collect::<Vec<_>>(), [("toy", "1.2.3")]);
}

#[test]
fn a_plugins_settings_are_reported_by_their_path() {
    for (old, new, start) in [
        (", config: {bays: 1}", "", "resources[0]: missing key `config`"),
        ("{bays: 1}", "null", "resources[0].config: missing key `bays`"),
        ("bays", "bay", "resources[0].config: unknown key `bay`; did you mean `bays`?"),
        ("shelf", "shelf, provider: {}", "resources[0]: unknown key `provider`"),
        ("bays: 1", "bays: -1", "resources[0].config.bays: found the number -1"),
        ("bays: 1", "bays: 1, tags: [a, {}]", "resources[0].config.tags[1]: found a mapping"),
        ("bays: 1", "bays: 1, path: ''", "resources[0].config.path: the path is empty"),
        ("bays: 1", "bays: 1, path: 'a,b'", "resources[0].config.path: `a,b` has a comma"),
        ("bays: 1", "bays: 1, path: $HOME/a", "resources[0].config.path: `$` is not expanded"),
        ("cart", "cart, config: {wheels: 256}", "datapaths[0].config.wheels: found the number"),
        ("narrow", "narrow, config: {unit: 1}", "backends[0].config: unknown key `unit`; remove"),
    ] {
        refused(&[(old, new)], &format!("storage.{start}"));
    }
}

#[test]
fn a_panic_in_a_check_is_an_internal_error_at_its_entry() {
    let text = edited(&[("cart", "cart, config: {wheels: 13}")]);
    let error = dump_of(Spec::from_yaml(&text)).unwrap_err();
    assert_eq!(error.code(), Code::Internal);
    assert_starts(error.message(), "storage.datapaths[0]: the plugin panicked: ");
}

#[test]
fn ids_are_unique_within_a_group_only() {
    for (group, id) in
        [("resources", "rack"), ("resolvers", "names"), ("datapaths", "io"), ("backends", "main")]
    {
        let start = format!("storage.{group}[1].id: `{id}` is also the id of storage.{group}[0]");
        refused_with_two(&[(&format!("id: {id}2"), &format!("id: {id}"))], &start);
    }
    let one_id = ["rack", "names", "main"]
        .iter()
        .fold(BASE.into(), |text: String, id| text.replace(id, "io"));
    dump_of(Spec::from_yaml(&one_id)).unwrap();
}

#[test]
fn references_exist() {
    for (key, id) in [("resource", "rack"), ("resolver", "names"), ("datapath", "io")] {
        let message = format!("no {key} has the id `{id}x`; did you mean `{id}`?");
        let edit = (&*format!("{key}: {id}"), &*format!("{key}: {id}x"));
        refused(&[edit], &format!("storage.backends[0].{key}: {message}"));
    }
    refused(
        &[("\n    - {id: io, type: cart}", " []")],
        "storage.backends[0].datapath: no datapath has the id `io`; declare it in",
    );
}

#[test]
fn the_contract_holds() {
    for (old, new, key, need) in [
        ("shelf", "floor", "resource", "a `shelf` resource, but storage.resources[0].type is `fl"),
        ("labels", "index", "resolver", "a `labels` resolver, but storage.resolvers[0].type is"),
        ("cart", "crane", "datapath", "a `cart` datapath, but storage.datapaths[0].type is `crane"),
        ("bays: 1", "bays: 2", "resource", "1 slice, but storage.resources[0] has 2"),
        ("toy", "file", "resolver", "the scheme `toy` or `toy+suffix`, but storage.resolvers[0]"),
        ("toy", "toys", "resolver", "the scheme"),
        ("toy", "toy+", "resolver", "the scheme"),
        ("toy", "TOY", "resolver", "the scheme"),
    ] {
        let start = format!("storage.backends[0].{key}: the contract `narrow` needs {need}");
        refused(&[(old, new)], &start);
    }
    for bays in ["bays: 1", "bays: 5"] {
        let start = "storage.backends[0].resource: the contract `wide` needs 2 to 4 slices";
        refused(&[("narrow", "wide"), ("bays: 1", bays)], start);
    }
}

#[test]
fn schemes_are_well_formed_and_unique() {
    for scheme in ["toy+a_b", "toy+é", "toy+a b"] {
        let start = format!("storage.resolvers[0].scheme: `{scheme}` is not a URI");
        refused(&[("toy", scheme)], &start);
    }
    dump_of(Spec::from_yaml(&edited(&[("toy", "toy+a.1-b+c")]))).unwrap();
    refused_with_two(
        &[("toy+b", "toy")],
        "storage.resolvers[1].scheme: `toy` is also the scheme of storage.resolvers[0]",
    );
}

#[test]
fn no_component_serves_two_backends() {
    for (key, id) in [("resource", "rack"), ("resolver", "names"), ("datapath", "io")] {
        let shared = (&*format!("{key}: {id}2"), &*format!("{key}: {id}"));
        refused_with_two(
            &[("bays: 2", "bays: 1"), ("wide", "narrow"), shared],
            &format!("storage.backends[1].{key}: `{id}` already serves storage.backends[0]"),
        );
    }
}

#[test]
fn every_component_serves_a_backend() {
    for (edit, start) in SECOND.into_iter().zip([
        "storage.resources[1]: no backend uses `rack2`",
        "storage.resolvers[1]: no backend uses `names2`",
        "storage.datapaths[1]: no backend uses `io2`",
    ]) {
        refused(&[edit], start);
    }
}

#[test]
fn there_is_a_backend() {
    let text = "storage: {resources: [], resolvers: [], datapaths: [], backends: []}";
    assert_starts(&refusal(dump_of(Spec::from_yaml(text))), "storage.backends: the list is empty");
}
