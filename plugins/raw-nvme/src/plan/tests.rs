use tutti_drives::stripe::Record;

use super::*;

const UNIT: Option<u64> = Some(4096);

fn drives(contents: impl IntoIterator<Item = Contents>) -> Vec<Probe> {
    let probe = |(contents, n)| Probe {
        path: format!("/dev/d{n}"),
        size: 8 << 20,
        contents,
        token: format!("erase-{n}"),
    };
    contents.into_iter().zip(0..).map(probe).collect()
}

fn new_labels<const N: usize>(unit: Option<u64>) -> [Label; N] {
    plan_labels(&drives(vec![Contents::Blank; N]), unit, &[]).unwrap().try_into().unwrap()
}

fn labelled(labels: &[&Label]) -> Vec<Probe> {
    drives(labels.iter().map(|&label| Contents::Labelled(label.clone())))
}

#[track_caller]
fn refused(probes: &[Probe], unit: Option<u64>, cause: &str) {
    let error = plan_labels(probes, unit, &[]).unwrap_err();
    assert!(error.message().contains(cause), "{error}");
}

#[test]
fn labels_and_not_the_list_give_the_order() {
    let [a, b, c] = new_labels(UNIT);
    assert_eq!((a.bytes, c.shard), (6 << 20, 2));
    assert_eq!(plan_labels(&labelled(&[&c, &a, &b]), UNIT, &[]).unwrap(), [c, a, b]);
}

#[test]
fn a_new_drive_never_takes_the_number_of_a_missing_one() {
    let [_, mut kept, _] = new_labels(None);
    for expected in [[3, 1, 4], [5, 1, 6]] {
        let probes = drives([Contents::Blank, Contents::Labelled(kept), Contents::Blank]);
        let labels = plan_labels(&probes, None, &[]).unwrap();
        assert_eq!(labels.iter().map(|label| label.number).collect::<Vec<_>>(), expected);
        kept = labels[1].clone();
    }
}

#[test]
fn a_refusal_offers_no_token_of_a_drive_that_has_no_part_in_it() {
    let ([a, b], [twin]) = (new_labels(None), new_labels(None));
    refused(&labelled(&[&a, &b, &twin]), None, "/dev/d2, or lose the data with `claim: [erase-2]`");
}

#[test]
fn drives_that_disagree_are_named() {
    let ([a, b], [_, stranger], [lone]) = (new_labels(UNIT), new_labels(UNIT), new_labels(None));
    refused(&labelled(&[&a, &stranger]), UNIT, "/dev/d1 is not of the target");
    refused(&labelled(&[&a, &a]), UNIT, "/dev/d1 is a copy of /dev/d0");
    refused(&labelled(&[&a, &b]), Some(8192), "set it to 4096");
    refused(&labelled(&[&a]), None, "one of 2 striped drives");
    refused(&labelled(&[&a, &lone, &b]), None, "`claim: [erase-0, erase-2]`");
    refused(&labelled(&[&lone, &b]), UNIT, "a target by itself");
    refused(&labelled(&[&lone, &lone]), None, "are both target 0");
    refused(&drives([Contents::Blank, Contents::Labelled(b.clone())]), UNIT, "/dev/d0 is not of");
    let mut shrunk = labelled(&[&a, &b]);
    shrunk[1].size -= 512;
    refused(&shrunk, UNIT, "/dev/d1 is too short");
}

#[test]
fn a_drive_is_erased_only_for_its_own_token() {
    let probes = drives([Contents::Foreign("swap space"), Contents::Foreign("a RAID member")]);
    refused(&probes, UNIT, "`claim: [erase-0, erase-1]`");
    let error = plan_labels(&probes, UNIT, &["erase-0".into()]).unwrap_err();
    assert!(error.message().starts_with("/dev/d1 holds a RAID member;"), "{error}");
    let both = ["erase-0".into(), "ERASE-1 ".into()];
    assert_eq!(plan_labels(&probes, UNIT, &both).unwrap().len(), 2);
}

#[test]
fn interrupted_labelling_is_restarted_or_completed() {
    let [a, b] = new_labels(UNIT);
    let unready = Label { ready: false, ..b };
    let half = drives([Contents::Blank, Contents::Labelled(unready.clone())]);
    assert_ne!(plan_labels(&half, UNIT, &[]).unwrap()[1].id, a.id);
    assert_eq!(plan_labels(&labelled(&[&a, &unready]), UNIT, &[]).unwrap()[1].id, a.id);
}

#[test]
fn the_longest_label_fits_its_place() {
    let [label] = new_labels(None);
    let (number, shard, shards, unit, bytes) = (usize::MAX, 255, 256, u64::MAX, u64::MAX);
    let longest =
        Label { number, numbers: number, shard, shards, unit, bytes, ready: false, ..label };
    assert_eq!(longest.encode().len(), crate::label::LABEL_BYTES);
}

#[test]
fn a_new_drive_never_joins_the_target_of_another() {
    let [label] = new_labels(None);
    for (numbers, cause) in [(0, "Tutti did not write"), (usize::MAX, "no number for a new drive")]
    {
        let kept = Contents::Labelled(Label { numbers, ..label.clone() });
        refused(&drives([kept, Contents::Blank]), None, cause);
    }
}

#[test]
fn a_label_with_part_of_a_unit_or_too_long_an_id_is_refused() {
    let edits: [fn(&mut Label); 2] = [|label| label.bytes -= 1, |label| label.id.push('0')];
    for edit in edits {
        let mut labels: [_; 2] = new_labels(UNIT);
        labels.iter_mut().for_each(edit);
        let cause = "/dev/d0 has a label that Tutti did not write";
        refused(&labelled(&labels.each_ref()), UNIT, cause);
    }
}
