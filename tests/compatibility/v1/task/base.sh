#!/bin/sh
touch prepared
