package com.example;

import org.junit.jupiter.api.*;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class CalcTest {
    @Test void adds() { System.out.println("<!ENTITY a \"b\"> <?xml version=\"1.0\"?> ]]>"); }
    @Test void fails() { Assertions.fail("\u001b[31m<red> \0 <!ENTITY a \"b\">"); }
    @Test void throwsUp() { throw new IllegalStateException(); }
    @Test @Disabled void skips() {}
    @ParameterizedTest @ValueSource(strings = {"a", "<&>"}) void takes(String text) {}

    @Nested class Inner {
        @Test void stays() {}
    }
}
