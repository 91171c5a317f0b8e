//! The same checks for every engine. One that this machine lacks is shown as ignored.
//!
//! `TUTTI_TEST_GPU` picks the GPU (default 0). `scripts/test_arm.sh` runs NEON under emulation.

mod checksums;
mod matrices;
mod refusals;
mod subject;
mod tasks;
mod vectors;

use libtest_mimic::{Arguments, Trial};
use tutti_ec::Engine;

use subject::Subject;

macro_rules! named {
    ($($check:path),* $(,)?) => { [$((stringify!($check), $check as _)),*] };
}

type Checks<T, const N: usize> = [(&'static str, T); N];

const EVERYWHERE: Checks<fn(&Subject), 12> = named![
    vectors::create,
    vectors::update,
    vectors::galois_mul,
    tasks::odd_lengths_and_addresses,
    tasks::every_number_of_rows_and_the_widest_shapes,
    tasks::every_product_of_two_bytes,
    tasks::every_loss_recovers,
    tasks::some_of_the_lost_from_more_than_enough,
    tasks::asking_for_nothing_changes_nothing,
    tasks::capabilities,
    refusals::bad_lists,
    refusals::too_many_missing,
];

const ON_THE_HOST: Checks<fn(Engine), 1> = named![checksums::fused];

const ONCE: Checks<fn(), 10> = named![
    checksums::known_answers,
    vectors::singular,
    matrices::geometry,
    matrices::vandermonde_is_refused_exactly_where_it_is_unsafe,
    matrices::raw_is_accepted_exactly_when_no_minor_is_zero,
    matrices::raw_cauchy_is_accepted_at_any_size,
    matrices::raw_too_large_to_prove,
    refusals::missing_engines,
    refusals::wrong_number_of_checksums,
    tasks::threads_share_a_codec_past_the_size_of_its_cache,
];

fn trial(name: String, check: Result<impl FnOnce() + Send + 'static, String>) -> Trial {
    let name = name.replace(' ', "");
    match check {
        Ok(check) => Trial::test(name, move || {
            check();
            Ok(())
        }),
        Err(reason) => {
            let name = format!("{name} ({reason})");
            Trial::test(name, move || Err(reason.into())).with_ignored_flag(true)
        }
    }
}

fn main() {
    let mut trials = Vec::from(ONCE.map(|(name, check)| trial(name.into(), Ok(check))));
    let mut subjects = vec![("cuda", Subject::gpu())];
    for &engine in Engine::ALL {
        let found =
            engine.is_available().then_some(engine).ok_or("not on this processor".to_owned());
        for (name, check) in ON_THE_HOST {
            let check = found.clone().map(|engine| move || check(engine));
            trials.push(trial(format!("{engine}::{name}"), check));
        }
        subjects.push((engine.name(), found.map(Subject::Host)));
    }
    for (engine, subject) in subjects {
        for (name, check) in EVERYWHERE {
            let check = subject.clone().map(|subject| move || check(&subject));
            trials.push(trial(format!("{engine}::{name}"), check));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
