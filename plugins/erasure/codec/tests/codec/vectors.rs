//! Known answers, computed with ISA-L.

use std::sync::LazyLock;

use serde_json::Value;
use tutti_ec::{Codec, ErrorKind, Matrix};

use crate::matrices::determinant;
use crate::subject::{Call, Subject};

static VECTORS: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("vectors.json")).unwrap());

fn section(name: &str) -> &'static [Value] {
    let entries = VECTORS[name].as_array().unwrap();
    assert!(!entries.is_empty());
    entries
}

fn number(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

fn block(hex: &Value) -> Vec<u8> {
    let hex = hex.as_str().unwrap();
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

fn blocks(list: &Value) -> Vec<Vec<u8>> {
    list.as_array().unwrap().iter().map(block).collect()
}

fn codec(subject: &Subject, case: &Value) -> Codec {
    let matrix = if case["matrix"] == "cauchy" { Matrix::Cauchy } else { Matrix::Vandermonde };
    subject.codec(number(&case["n"]), number(&case["k"]), matrix)
}

pub(crate) fn create(subject: &Subject) {
    for case in section("cases") {
        let (named, rows) = (codec(subject, case), blocks(&case["parity_rows"]).concat());
        assert_eq!(named.coefficients(), rows, "{}", case["name"]);
        let raw = subject.codec(named.data_blocks(), named.parity_blocks(), Matrix::Raw(&rows));
        let (data, parity) = (blocks(&case["data"]), blocks(&case["parity"]));
        for codec in [named, raw] {
            assert!(subject.makes(Call::Create(&codec), &data, &parity), "{}", case["name"]);
        }
    }
}

pub(crate) fn update(subject: &Subject) {
    for update in section("updates") {
        let case = section("cases").iter().find(|case| case["name"] == update["case"]).unwrap();
        let (codec, index) = (codec(subject, case), number(&update["index"]));
        let change = [block(&case["data"][index]), block(&update["new_block"])];
        let parity =
            subject.outputs_of(Call::Update(&codec, &[index]), &change, &blocks(&case["parity"]));
        assert_eq!(parity, blocks(&update["new_parity"]), "{}", case["name"]);
    }
}

pub(crate) fn galois_mul(subject: &Subject) {
    for case in section("galois_mul") {
        let (sources, products) = (blocks(&case["src"]), blocks(&case["dst"]));
        let matrix = subject.multiplier(sources.len(), &blocks(&case["rows"]).concat());
        assert!(subject.makes(Call::GaloisMul(&matrix), &sources, &products));
    }
}

pub(crate) fn singular() {
    for case in section("singular") {
        let rows = blocks(&case["parity_rows"]).concat();
        let (n, k) = (number(&case["n"]), number(&case["k"]));
        let refusal = |matrix| Codec::new(n, k, matrix).unwrap_err();
        for error in [refusal(Matrix::Vandermonde), refusal(Matrix::Raw(&rows))] {
            assert_eq!(error.kind(), ErrorKind::UnsafeMatrix);
            assert!(error.to_string().contains("use a Cauchy matrix"), "{error}");
        }
        // The loss that the message names is one that cannot be recovered.
        let message = refusal(Matrix::Raw(&rows)).to_string();
        let named = &message[message.find('[').unwrap()..=message.find(']').unwrap()];
        for loss in [&serde_json::from_str(named).unwrap(), &case["erased"]] {
            let lost: u32 = loss.as_array().unwrap().iter().map(|at| 1 << number(at)).sum();
            assert_eq!(lost.count_ones() as usize, k, "{loss}");
            assert_eq!(determinant(&rows, n, !lost >> n & ((1 << k) - 1), lost % (1 << n)), 0);
        }
    }
}
