"""x86-64 and AArch64: schedules, vector code and exported libraries."""
