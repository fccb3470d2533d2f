//! The arithmetic. It knows nothing of files or checkpoints.
//!
//! Work is cut into chunks of a fixed size, each chunk is computed by one thread, and no sum
//! crosses two chunks. So the bytes of a result do not depend on the number of threads.

pub mod forward;
pub mod gptq;
pub mod grid;
pub mod matrix;
pub mod pack;

/// The kernels that `faer` picks on this CPU. They add in different orders, so they round
/// differently.
pub fn simd_level() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        return "avx512";
    } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        return "avx2";
    }
    std::env::consts::ARCH
}
