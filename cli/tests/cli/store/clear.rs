use super::*;

/// Values that share a block, values of whole blocks, and one that needs a segment of its own.
const SIZES: [usize; 6] = [40, 300, 1000, 4096, 70_001, 3 << 20];

/// Writes two namespaces in turns, so that their values lie side by side. Each key is put twice.
fn fill_two_namespaces(sandbox: &Sandbox, location: &str) {
    for sizes in SIZES.chunks(3) {
        for namespace in ["secret", "secret-not"] {
            let store = open(sandbox, location, namespace);
            for (size, age) in sizes.iter().flat_map(|&size| [(size, "old"), (size, "new")]) {
                put(&store, &size.to_string(), &value(&format!("{age} {namespace}"), size));
            }
            put(&store, "deleted", &value(&format!("old {namespace}"), 500));
            store.delete(&["deleted"]).unwrap();
        }
    }
}

fn check_erased(sandbox: &Sandbox, namespace: &str) {
    for age in ["old", "new"] {
        assert_eq!(files_with(sandbox, &format!("{age} {namespace}")), [""; 0], "{age}");
    }
}

fn clearing_erases_the_bytes(location: &str) {
    for is_live in [false, true] {
        let sandbox = sandbox();
        fill_two_namespaces(&sandbox, location);
        assert!(!files_with(&sandbox, "new secret").is_empty());
        let reopen = || open(&sandbox, location, "secret-not");
        let server = is_live.then(reopen);
        let report = sandbox.json(&format!("store clear {location} --namespace secret"));
        assert_eq!(report["cleared_keys"], SIZES.len());
        assert_eq!(report["cleared_bytes"], SIZES.iter().sum::<usize>());
        check_erased(&sandbox, "secret");
        assert_eq!(sandbox.json(&format!("store verify {location}"))["keys"], SIZES.len());

        let store = server.unwrap_or_else(reopen);
        for size in SIZES {
            assert!(get(&store, &size.to_string(), size) == Some(value("new secret-not", size)));
        }
        let server = Some(store).filter(|_| is_live);
        let report = sandbox.succeeds(&format!("store clear {location}"));
        assert!(report.starts_with("vllm: cleared 6 values (3.1 MiB)\n"), "{report}");
        check_erased(&sandbox, "secret-not");

        let store = server.unwrap_or_else(reopen);
        assert_eq!(store.statistics().unwrap().keys, 0);
        fill(&store, 2);
        assert_eq!(count_hits(&store, 2), 2);
    }
}

#[test]
fn it_erases_a_directory() {
    clearing_erases_the_bytes(DIRECTORY);
}

#[test]
fn it_erases_a_list_of_drives() {
    clearing_erases_the_bytes(LIST);
}

#[test]
fn it_erases_a_stripe() {
    clearing_erases_the_bytes(STRIPE);
}

#[test]
fn it_erases_an_erasure_set() {
    clearing_erases_the_bytes(ERASURE);
}

#[test]
fn values_that_one_process_has_just_put_are_erased_from_among_those_of_another() {
    let sandbox = sandbox();
    let stores = ["secret", "public"].map(|namespace| open(&sandbox, LIST, namespace));
    for key in (0..12).map(|key| key.to_string()) {
        put(&stores[0], &key, &value("secret", 100));
        put(&stores[1], &key, &value("public", 100));
    }
    sandbox.succeeds(&format!("store clear {LIST} --namespace secret"));
    assert_eq!(files_with(&sandbox, "secret"), [""; 0]);
    for key in (0..12).map(|key| key.to_string()) {
        assert_eq!(get(&stores[0], &key, 100), None);
        assert_eq!(get(&stores[1], &key, 100), Some(value("public", 100)));
    }
}

#[test]
fn only_a_prefix_that_is_given_as_one_picks_longer_names() {
    let (sandbox, long) = (sandbox(), "x".repeat(300));
    for namespace in ["vllm/ab12/0", "vllm/ab12/1", "vllm/cd34/0", "", &long] {
        fill(&open(&sandbox, DIRECTORY, namespace), 1);
    }
    let clear = |flag: &str| format!("store clear {DIRECTORY} {flag}");
    let keys = || sandbox.json(&format!("store stat {DIRECTORY}"))["keys"].clone();
    let report = sandbox.run(&clear("--namespace vllm/ab"), 0, "lists no namespace `vllm/ab`");
    assert_eq!(report, "vllm: cleared 0 values (0 B)\n");
    sandbox.fails(&clear("--namespace-prefix vllm/ef"), 1, "no namespace starts with");
    sandbox.fails(&clear("--namespace-prefix="), 2, "a value is required");
    sandbox.fails(&clear("--namespace-prefix xx"), 1, "only the start of a namespace's name");
    assert_eq!(keys(), 5);

    let report = sandbox.succeeds(&clear("--namespace-prefix vllm/ab"));
    assert_eq!(report, "vllm: cleared 2 values (128 KiB)\n  vllm/ab12/0\n  vllm/ab12/1\n");
    assert_eq!(sandbox.json(&clear("--namespace="))["cleared_keys"], 1);
    assert_eq!(sandbox.json(&clear(&format!("--namespace {long}")))["cleared_keys"], 1);
    assert_eq!(keys(), 1);
    assert_eq!(count_hits(&open(&sandbox, DIRECTORY, "vllm/cd34/0"), 1), 1);
}
