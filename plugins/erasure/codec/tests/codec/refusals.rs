//! Calls that are refused, each with its own kind of error and nothing written.

use tutti_ec::{Codec, Engine, ErrorKind, Matrix, crc32c_sectors};

use crate::subject::{Call, Subject, aligned, contents};

/// Makes a call on blocks of these lengths, and gives its message.
#[track_caller]
fn refused(
    subject: &Subject,
    call: Call,
    inputs: &[usize],
    outputs: &[usize],
    kind: ErrorKind,
) -> String {
    let [inputs, before] =
        [inputs, outputs].map(|lengths| Vec::from_iter(lengths.iter().map(|&n| vec![7; n])));
    let mut outputs = aligned(&before);
    let error = subject.run(call, &aligned(&inputs), &mut outputs).unwrap_err();
    assert_eq!((error.kind(), contents(&outputs)), (kind, before), "{error}");
    error.to_string()
}

pub(crate) fn bad_lists(subject: &Subject) {
    use ErrorKind::{BlockIndex, BlockLength, Geometry};
    let (codec, matrix) = (&subject.codec(2, 2, Matrix::Cauchy), &subject.multiplier(2, &[1, 2]));
    let two: &[usize] = &[200, 200];
    for (call, inputs, outputs, kind) in [
        (Call::Create(codec), &[200][..], two, Geometry),
        (Call::Create(codec), &[200; 300], two, Geometry),
        (Call::Create(codec), two, &[200; 3], Geometry),
        (Call::Create(codec), &[200, 199], two, BlockLength),
        (Call::Create(codec), two, &[200, 201], BlockLength),
        (Call::Update(codec, &[0]), two, &[200], Geometry),
        (Call::Update(codec, &[2]), two, two, BlockIndex),
        (Call::Update(codec, &[1, 1]), &[200; 4], two, BlockIndex),
        (Call::Update(codec, &[0]), &[199, 200], two, BlockLength),
        (Call::Update(codec, &[0]), &[200, 199], two, BlockLength),
        (Call::Recover(codec, &[0, 0], &[1, 2]), two, two, BlockIndex),
        (Call::Recover(codec, &[0, 4], &[1, 2]), two, two, BlockIndex),
        (Call::Recover(codec, &[0, 3], &[1, 1]), two, two, BlockIndex),
        (Call::Recover(codec, &[0, 3], &[1, 3]), two, two, BlockIndex),
        (Call::Recover(codec, &[0, 3], &[1, usize::MAX]), two, two, BlockIndex),
        (Call::Recover(codec, &[0, 3], &[1, 2]), two, &[200, 0], BlockLength),
        (Call::GaloisMul(matrix), two, two, Geometry),
        (Call::GaloisMul(matrix), &[200], &[200], Geometry),
        (Call::GaloisMul(matrix), two, &[100], BlockLength),
    ] {
        refused(subject, call, inputs, outputs, kind);
    }
}

pub(crate) fn too_many_missing(subject: &Subject) {
    let codec = subject.codec(4, 2, Matrix::Cauchy);
    let call = Call::Recover(&codec, &[5, 0, 2], &[1]);
    let message = refused(subject, call, &[9; 3], &[9], ErrorKind::TooManyMissing);
    assert!(message.contains("blocks [1, 3, 4] are missing"), "{message}");
}

pub(crate) fn missing_engines() {
    let (present, missing): (Vec<Engine>, Vec<Engine>) =
        Engine::ALL.iter().partition(|engine| engine.is_available());
    assert!(!missing.is_empty(), "no processor is both x86 and Arm");
    for engine in missing {
        let codec = Codec::new(2, 1, Matrix::Cauchy).unwrap();
        assert_eq!((codec.engine(), engine.capabilities()), (present[0], None));
        assert_eq!(codec.with_engine(engine).unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

pub(crate) fn wrong_number_of_checksums() {
    let (codec, mut parity) = (Codec::new(1, 1, Matrix::Cauchy).unwrap(), [[0; 4097]]);
    for crc_count in [0, 3, 5] {
        let error = codec.create_with_crc(&[[1; 4097]], &mut parity, &mut vec![0; crc_count]);
        assert_eq!((error.unwrap_err().kind(), parity), (ErrorKind::BlockLength, [[0; 4097]]));
        let error = crc32c_sectors(&parity[0], &mut vec![0; crc_count]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BlockLength);
    }
}
