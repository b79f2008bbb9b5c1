package com.example;

import org.junit.jupiter.api.*;

class RerunTest {
    static int tries;

    @Test void flaky() { Assertions.assertTrue(tries++ > 0); }
    @Test void adds() {}
}
