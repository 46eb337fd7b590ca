// Written by tools/fit_polynomials.py, which says what each is: change that, not this.

//# tail_pivot
#define tail_pivot_$T 4

//# expm1_fit
$T expm1_fit_$T($T x) {
#if $bits == 32
    $T sum = 0.0013870685$f;
    sum = fma(sum, x, 0.008366269$f);
    sum = fma(sum, x, 0.041667435$f);
    sum = fma(sum, x, 0.16666546$f);
    sum = fma(sum, x, 0.49999997$f);
#else
    $T sum = 2.0894304874975617e-09$f;
    sum = fma(sum, x, 2.510870902757877e-08$f);
    sum = fma(sum, x, 2.755732851050082e-07$f);
    sum = fma(sum, x, 2.7557245104976783e-06$f);
    sum = fma(sum, x, 2.4801587279854306e-05$f);
    sum = fma(sum, x, 0.00019841269885372546$f);
    sum = fma(sum, x, 0.0013888888888893445$f);
    sum = fma(sum, x, 0.00833333333332179$f);
    sum = fma(sum, x, 0.041666666666666685$f);
    sum = fma(sum, x, 0.16666666666666677$f);
    sum = fma(sum, x, 0.5$f);
#endif
    return sum;
}

//# erfc_fit
$T erfc_fit_$T($T x) {
#if $bits == 32
    $T sum = 0.001718526$f;
    sum = fma(sum, x, 0.012133589$f);
    sum = fma(sum, x, -0.04417238$f);
    sum = fma(sum, x, 0.11691827$f);
    sum = fma(sum, x, -0.25014582$f);
    sum = fma(sum, x, 0.43782303$f);
    sum = fma(sum, x, -0.6398031$f);
    sum = fma(sum, x, 0.77598673$f);
    sum = fma(sum, x, -0.74523234$f);
    sum = fma(sum, x, 0.46599028$f);
#else
    $T sum = 2.5129273657124098e-09$f;
    sum = fma(sum, x, 5.041432032592791e-10$f);
    sum = fma(sum, x, -3.06314090613364e-08$f);
    sum = fma(sum, x, -5.045269684688602e-09$f);
    sum = fma(sum, x, 2.3042389036086573e-07$f);
    sum = fma(sum, x, -7.850443347540675e-08$f);
    sum = fma(sum, x, -1.578340677065014e-06$f);
    sum = fma(sum, x, 2.161463084395625e-06$f);
    sum = fma(sum, x, 9.261680824915365e-06$f);
    sum = fma(sum, x, -3.170226358545871e-05$f);
    sum = fma(sum, x, -1.7097479162243143e-05$f);
    sum = fma(sum, x, 0.000318339290350993$f);
    sum = fma(sum, x, -0.0007168524063503672$f);
    sum = fma(sum, x, -0.0007986937548439834$f);
    sum = fma(sum, x, 0.010862633680143343$f);
    sum = fma(sum, x, -0.04325810186417134$f);
    sum = fma(sum, x, 0.11759313294052996$f);
    sum = fma(sum, x, -0.25025386455844423$f);
    sum = fma(sum, x, 0.437719534555165$f);
    sum = fma(sum, x, -0.6397976666280931$f);
    sum = fma(sum, x, 0.7759917751374756$f);
    sum = fma(sum, x, -0.74523247093223$f);
    sum = fma(sum, x, 0.465990237251105$f);
#endif
    return sum;
}

//# ndtr_fit
$T ndtr_fit_$T($T x) {
#if $bits == 32
    $T sum = -0.00028793613$f;
    sum = fma(sum, x, 4.4782657e-05$f);
    sum = fma(sum, x, 0.0027318227$f);
    sum = fma(sum, x, -0.0039417767$f);
    sum = fma(sum, x, -0.016078146$f);
    sum = fma(sum, x, 0.08783579$f);
    sum = fma(sum, x, -0.21662451$f);
    sum = fma(sum, x, 0.3310251$f);
    sum = fma(sum, x, -0.27502674$f);
    sum = fma(sum, x, -0.11178717$f);
#else
    $T sum = -3.0650573441660533e-09$f;
    sum = fma(sum, x, -2.878050629426115e-09$f);
    sum = fma(sum, x, 2.7713966729966858e-08$f);
    sum = fma(sum, x, 4.2098163320296225e-08$f);
    sum = fma(sum, x, -1.219148681017545e-07$f);
    sum = fma(sum, x, -3.209282532148342e-07$f);
    sum = fma(sum, x, 3.274244270068201e-07$f);
    sum = fma(sum, x, 1.8796037093542988e-06$f);
    sum = fma(sum, x, -2.623637957571498e-07$f);
    sum = fma(sum, x, -1.0188782653191157e-05$f);
    sum = fma(sum, x, -3.539590433746734e-06$f);
    sum = fma(sum, x, 5.804692605442228e-05$f);
    sum = fma(sum, x, 2.695311479436406e-05$f);
    sum = fma(sum, x, -0.00037836582655155634$f);
    sum = fma(sum, x, 6.448470478950464e-07$f);
    sum = fma(sum, x, 0.002778943569729359$f);
    sum = fma(sum, x, -0.003921435966671984$f);
    sum = fma(sum, x, -0.016088078397567793$f);
    sum = fma(sum, x, 0.0878324683166647$f);
    sum = fma(sum, x, -0.2166238180289958$f);
    sum = fma(sum, x, 0.33102527424318307$f);
    sum = fma(sum, x, -0.2750267353454817$f);
    sum = fma(sum, x, -0.11178717396062128$f);
#endif
    return sum;
}
