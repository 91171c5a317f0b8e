//! Job files, as people write them.

use std::fs;

use serde_json::json;

use crate::sandbox::{PROGRAM, Sandbox};
use crate::vectors::{Vector, digest};

pub(crate) fn a_providers_spelling_gives_the_same_sector() {
    let names = [
        ("2KiB", "StackedDrg2KiBV1_1"),
        ("2KiB-legacy", " registeredsealproof_stackeddrg2kibv1 "),
        ("2KiB-api-1.2", "StackedDrg2KiBV1_1_Feat_SyntheticPoRep"),
    ];
    for (index, (vector, proof)) in names.into_iter().enumerate() {
        let (sandbox, vector) = (Sandbox::new(), Vector::named(vector));
        let mut sectors = vector.job(&sandbox, 1)["sectors"].take();
        for sector in sectors.as_array_mut().unwrap() {
            let id = crate::vectors::bytes(&sector["prover_id"]);
            let actor = leb128::read::unsigned(&mut &id[..]).unwrap();
            sector["prover_id"] = format!("{}0{actor}", ["f", "t", "F"][index]).into();
            sector["ticket"] =
                format!("0x{}", sector["ticket"].as_str().unwrap().to_uppercase()).into();
            sector["sector_id"] = sector["sector_id"].to_string().into();
        }
        let text = format!("\u{feff}{:#}\n", json!({"proof": proof, "sectors": sectors}));
        let text = text.replace('\n', "\r\n").replace("  ", "\t");
        let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        sandbox.write("job.json", if index == 0 { utf16 } else { text.into_bytes() });
        let (report, messages) = sandbox.seal_verbosely("");
        assert!(!messages.contains("warning"), "{messages}");
        vector.check(&report);
    }
}

pub(crate) fn data_may_be_short_or_already_padded() {
    let (sandbox, vector) = (Sandbox::new(), Vector::named("4KiB"));
    let (job, data) = (vector.job(&sandbox, 1), vector.data());
    let seal = |data: &[u8]| {
        let _ = fs::remove_dir_all(sandbox.path("out"));
        sandbox.write("data", data);
        sandbox.seal("")
    };
    sandbox.write_job(&job);
    let cache = seal(&data)[4]["cache"].as_str().unwrap().to_owned();
    let padded = &fs::read(format!("{cache}/sc-02-data-tree-d.dat")).unwrap()[..4096];
    assert_eq!(digest(padded), vector.sectors()[4]["unsealed_sha256"]);
    vector.check(&seal(padded));
    let filled = [&data[..1000], &[0; 3064]].concat();
    assert_eq!(seal(&data[..1000])[4], seal(&filled)[4]);
    let report = seal(&[]);
    assert_eq!(report[4]["comm_d"], report[0]["comm_d"]);

    for (data, cause) in [(&[1; 4065][..], "at most 4064"), (&[0xff; 4096], "no Fr32 padding")] {
        sandbox.write("data", data);
        sandbox.fails("", cause);
    }
}

pub(crate) fn a_bad_job_is_refused_by_its_cause() {
    let sandbox = Sandbox::new();
    let job = Vector::named("2KiB").job(&sandbox, 1);
    let changes = [
        ("/sector_size", json!(3000), "no sector has 3000 bytes"),
        ("/layers", json!(3), "no proof has 3 layers"),
        ("/layers", json!(null), "`layers` is missing"),
        ("/porep_id", json!("05"), "porep_id: `05` is not 32 bytes"),
        ("/api_version", json!("2.0.0"), "not an API version"),
        ("/sectors", json!([]), "list 1 to"),
        ("/sectors/1", job["sectors"][0].clone(), "sectors[0] and sectors[1] are both"),
        (
            "/sectors/2/prover_id",
            json!("f1abjxfbp274xpdqcpuaykwkfb43omjotacm2p3za"),
            "an ID address",
        ),
        ("/sectors/2/sector_id", json!(-1), "sectors[2].sector_id"),
        ("/sectors/2/sector_id", json!(1.5), "sectors[2].sector_id"),
        ("/sectors/2/ticket", json!("zz".repeat(32)), "sectors[2]: ticket"),
        ("/sectors/2/data", json!("absent"), "cannot read absent"),
        ("/sectors/2/data", json!("."), "not a regular file"),
    ];
    for (pointer, value, cause) in changes {
        let mut changed = job.clone();
        *changed.pointer_mut(pointer).unwrap() = value;
        sandbox.write_job(&changed);
        sandbox.fails("", cause);
    }
    let text = job.to_string();
    let texts = [
        (text.replace("\"data\"", "\"date\""), "did you mean `data`"),
        (text.replace("\"layers\"", "\"proof\":\"StackedDrg2KiBV1\",\"layers\""), "already fixes"),
        (text.replace("\"layers\"", "\"layers\":11,\"layers\""), "`layers` is repeated"),
        (text[..200].into(), "line 1"),
        (
            format!("{{\"proof\":\"StackedDrg2KiBV11\",\"sectors\":{}}}", job["sectors"]),
            "did you mean",
        ),
        ("[".repeat(100_000), "nest"),
        (" ".repeat(5 << 20), "split it"),
    ];
    for (text, cause) in texts {
        sandbox.write("job.json", text);
        sandbox.fails("", cause);
    }
    assert_eq!(sandbox.names(""), ["data", "job.json"]);
}

/// With 2 KiB for every sector size.
pub(crate) fn the_guides_commands_run() {
    let (sandbox, guide) = (Sandbox::new(), include_str!("../../../docs/operate/sealing.md"));
    let guide = guide.replace("Drg32GiB", "Drg2KiB").replace("Drg8MiB", "Drg2KiB");
    let guide = guide.replace("/mnt/", "mnt/").replace("/srv/", "mnt/");
    let blocks = |language| guide.split("```").filter_map(move |it| it.strip_prefix(language));
    sandbox.write("job.json", blocks("json\n").next().unwrap());
    sandbox.write("tutti.yaml", include_str!("../../../config/memfs.yaml"));
    fs::create_dir_all(sandbox.path("mnt/nvme0")).unwrap();
    sandbox.write("mnt/piece.car", "a deal");
    let lines: Vec<_> =
        blocks("sh\n").flat_map(str::lines).filter(|it| it.starts_with("tutti-seal")).collect();
    assert!(lines.len() >= 3, "{lines:?}");
    for line in lines {
        let script = line.replacen("tutti-seal", "\"$0\"", 1).replace("trees", "trees --seconds 1");
        let output = sandbox.command("sh").args(["-c", &script, PROGRAM]).output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    }
    assert_eq!(sandbox.names("mnt/sealing/sealed"), ["s-t01234-7", "s-t01234-8"]);
}
