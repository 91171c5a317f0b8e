//! What reading a config refuses, before any plugin is asked.

use tutti::Spec;

use crate::{BASE, assert_starts, edited, refusal};

#[track_caller]
fn refused(old: &str, new: &str, start: &str) {
    assert_starts(&refusal(Spec::from_yaml(&edited(&[(old, new)]))), start);
}

#[track_caller]
fn refused_with(head: &str, start: &str) {
    assert_starts(&refusal(Spec::from_yaml(&format!("{head}\n{BASE}"))), start);
}

#[test]
fn an_unreadable_file_is_an_invalid_argument_that_names_it() {
    let dir = tempfile::tempdir().unwrap();
    for path in [dir.path().join("absent.yaml"), dir.path().into()] {
        let start = format!("cannot read the config {}: ", path.display());
        assert_starts(&refusal(Spec::from_file(&path)), &start);
    }
}

#[test]
fn nodes_have_the_right_shape() {
    for (text, start) in [
        ("", "root: the value is empty; write a mapping"),
        ("# a remark", "root: the value is empty; write a mapping"),
        ("[1]", "root: found a list; write a mapping"),
        ("storage: 3", "storage: found the number 3; write a mapping"),
        ("storage: {resources: {}}", "storage.resources: found a mapping; write a list"),
    ] {
        assert_starts(&refusal(Spec::from_yaml(text)), start);
    }
    refused_with("accelerator: CUDA", "accelerator: found string \"CUDA\"; write a mapping");
    refused_with("plugins: {dirs: /a}", "plugins.dirs: found string \"/a\"; write a list");
    refused_with("plugins: {builtin: 2}", "plugins.builtin: found the number 2; write true or");
    refused("{id: io, type: cart}", "io", "storage.datapaths[0]: found string \"io\"; write a map");
    refused("{id: rack, type: shelf, config: {bays: 1}}", "[]", "storage.resources[0]: found a l");
    refused("id: rack", "id: [rack]", "storage.resources[0].id: found a list; write text");
    refused("cart", "cart, config: [1]", "storage.datapaths[0].config: found a list; write a map");
}

#[test]
fn a_missing_key_is_named_at_its_parent() {
    assert_starts(&refusal(Spec::from_yaml("runtime: {}")), "root: missing key `storage`");
    let groups = ["resources", "resolvers", "datapaths", "backends"];
    for absent in groups {
        let others = groups.iter().filter(|key| **key != absent).map(|key| format!("{key}: []"));
        let text = format!("storage: {{{}}}", others.collect::<Vec<_>>().join(", "));
        let start = format!("storage: missing key `{absent}`");
        assert_starts(&refusal(Spec::from_yaml(&text)), &start);
    }
    for (group, pair) in REQUIRED {
        let key = pair.split_once(':').unwrap().0;
        let text = edited(&[(pair, "")]).replace("{, ", "{").replace(", ,", ",");
        let start = format!("storage.{group}[0]: missing key `{key}`");
        assert_starts(&refusal(Spec::from_yaml(&text)), &start);
    }
}

const REQUIRED: [(&str, &str); 12] = [
    ("resources", "id: rack"),
    ("resources", "type: shelf"),
    ("resolvers", "id: names"),
    ("resolvers", "type: labels"),
    ("resolvers", "scheme: toy"),
    ("datapaths", "id: io"),
    ("datapaths", "type: cart"),
    ("backends", "id: main"),
    ("backends", "contract: narrow"),
    ("backends", "resource: rack"),
    ("backends", "resolver: names"),
    ("backends", "datapath: io"),
];

#[test]
fn required_text_is_not_empty() {
    for (group, pair) in REQUIRED {
        let key = pair.split_once(':').unwrap().0;
        let place = format!("storage.{group}[0].{key}");
        refused(pair, &format!("{key}: ''"), &format!("{place}: the text is empty"));
        refused(pair, &format!("{key}: null"), &format!("{place}: the value is empty"));
    }
}

#[test]
fn an_unknown_key_gets_the_nearest_known_one() {
    refused("storage", "Storage", "root: unknown key `Storage`; did you mean `storage`?");
    refused_with("zzz: 1", "root: unknown key `zzz`; use one of `accelerator`, `runtime`, `plac");
    refused_with("accelerator: {profil: a}", "accelerator: unknown key `profil`; did you mean `pr");
    refused_with("runtime: {accel-id: 0}", "runtime: unknown key `accel-id`; did you mean `accel_");
    refused_with("plugins: {dir: []}", "plugins: unknown key `dir`; did you mean `dirs`?");
    refused("backends", "backend", "storage: unknown key `backend`; did you mean `backends`?");
    refused("type: shelf", "tpye: a", "storage.resources[0]: unknown key `tpye`; did you mean `ty");
    refused("scheme", "schema", "storage.resolvers[0]: unknown key `schema`; did you mean `scheme");
    refused("id: io", "ID: io", "storage.datapaths[0]: unknown key `ID`; did you mean `id`?");
    refused("contract", "contact", "storage.backends[0]: unknown key `contact`; did you mean `con");
}

#[test]
fn integers_fit_their_type() {
    for number in ["2147483648", "-2147483649", "1.5", "one", "99999999999999999999999", ".nan"] {
        let message = refusal(Spec::from_yaml(&format!("runtime: {{accel_id: {number}}}\n{BASE}")));
        assert_starts(&message, "runtime.accel_id: found ");
        assert!(message.ends_with("a whole number from -2147483648 to 2147483647"), "{message}");
    }
}

#[test]
fn an_id_has_at_most_255_bytes() {
    let id = |text: String| Spec::from_yaml(&edited(&[("id: main", &format!("id: {text}"))]));
    id("a".repeat(255)).unwrap().validate().unwrap();
    assert_eq!(
        refusal(id("é".repeat(128))),
        "storage.backends[0].id: it has 256 bytes; shorten it to 255"
    );
}

#[test]
fn a_plugin_directory_is_taken_literally_or_refused() {
    refused_with("plugins: {dirs: [a, '']}", "plugins.dirs[1]: the path is empty");
    refused_with("plugins: {dirs: [$HOME/lib]}", "plugins.dirs[0]: `$` is not expanded");
}

#[test]
fn reading_does_not_validate() {
    let spec = Spec::from_yaml(&edited(&[("narrow", "unheard-of"), ("id: io", "id: other")]));
    assert_starts(&refusal(spec.unwrap().validate()), "storage.backends[0].datapath: ");
}
