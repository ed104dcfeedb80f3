//! Any bytes as a WAV file. What comes out must be whole frames.
#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let _ = ktape::audio::read_wav(&mut &*file, &mut |format, pcm| {
        assert_eq!(pcm.len() % format.frame_bytes(), 0);
        Ok(())
    });
});
