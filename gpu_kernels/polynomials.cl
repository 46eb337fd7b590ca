// Written by tools/fit_polynomials.py, which says what each is: change that, not this.

//# tail_pivot
#define tail_pivot_$T 4

//# expm1_fit
double expm1_fit_$T(double x) {
    double sum = 2.0894304874975617e-09;
    sum = fma(sum, x, 2.510870902757877e-08);
    sum = fma(sum, x, 2.755732851050082e-07);
    sum = fma(sum, x, 2.7557245104976783e-06);
    sum = fma(sum, x, 2.4801587279854306e-05);
    sum = fma(sum, x, 0.00019841269885372546);
    sum = fma(sum, x, 0.0013888888888893445);
    sum = fma(sum, x, 0.00833333333332179);
    sum = fma(sum, x, 0.041666666666666685);
    sum = fma(sum, x, 0.16666666666666677);
    sum = fma(sum, x, 0.5);
    return sum;
}

//# erf_fit
double erf_fit_$T(double x) {
    double sum = 1.181710875658915e-14;
    sum = fma(sum, x, -4.761935257092658e-13);
    sum = fma(sum, x, 8.734586588056709e-12);
    sum = fma(sum, x, -9.564102293809199e-11);
    sum = fma(sum, x, 6.823735257350457e-10);
    sum = fma(sum, x, -3.1606314135820944e-09);
    sum = fma(sum, x, 7.81575855214882e-09);
    sum = fma(sum, x, 8.257062341828443e-09);
    sum = fma(sum, x, -1.7378642504101315e-07);
    sum = fma(sum, x, 8.530613417274989e-07);
    sum = fma(sum, x, -2.428695627044451e-06);
    sum = fma(sum, x, 3.5632174543025945e-06);
    sum = fma(sum, x, 2.7974001611949194e-06);
    sum = fma(sum, x, -2.932479027711e-05);
    sum = fma(sum, x, 6.429079321318918e-05);
    sum = fma(sum, x, 2.5954838747330256e-05);
    sum = fma(sum, x, -0.00059014668567328);
    sum = fma(sum, x, 0.001696210498610988);
    sum = fma(sum, x, -0.00020919522506630402);
    sum = fma(sum, x, -0.019128446963620663);
    sum = fma(sum, x, 0.10277260330009397);
    sum = fma(sum, x, 0.6366197723676106);
    sum = fma(sum, x, 0.1283791670955125);
    return sum;
}

//# erfc_fit
double erfc_fit_$T(double x) {
    double sum = 2.5129273657124098e-09;
    sum = fma(sum, x, 5.041432032592791e-10);
    sum = fma(sum, x, -3.06314090613364e-08);
    sum = fma(sum, x, -5.045269684688602e-09);
    sum = fma(sum, x, 2.3042389036086573e-07);
    sum = fma(sum, x, -7.850443347540675e-08);
    sum = fma(sum, x, -1.578340677065014e-06);
    sum = fma(sum, x, 2.161463084395625e-06);
    sum = fma(sum, x, 9.261680824915365e-06);
    sum = fma(sum, x, -3.170226358545871e-05);
    sum = fma(sum, x, -1.7097479162243143e-05);
    sum = fma(sum, x, 0.000318339290350993);
    sum = fma(sum, x, -0.0007168524063503672);
    sum = fma(sum, x, -0.0007986937548439834);
    sum = fma(sum, x, 0.010862633680143343);
    sum = fma(sum, x, -0.04325810186417134);
    sum = fma(sum, x, 0.11759313294052996);
    sum = fma(sum, x, -0.25025386455844423);
    sum = fma(sum, x, 0.437719534555165);
    sum = fma(sum, x, -0.6397976666280931);
    sum = fma(sum, x, 0.7759917751374756);
    sum = fma(sum, x, -0.74523247093223);
    sum = fma(sum, x, 0.465990237251105);
    return sum;
}

//# ndtr_fit
double ndtr_fit_$T(double x) {
    double sum = -3.0650573441660533e-09;
    sum = fma(sum, x, -2.878050629426115e-09);
    sum = fma(sum, x, 2.7713966729966858e-08);
    sum = fma(sum, x, 4.2098163320296225e-08);
    sum = fma(sum, x, -1.219148681017545e-07);
    sum = fma(sum, x, -3.209282532148342e-07);
    sum = fma(sum, x, 3.274244270068201e-07);
    sum = fma(sum, x, 1.8796037093542988e-06);
    sum = fma(sum, x, -2.623637957571498e-07);
    sum = fma(sum, x, -1.0188782653191157e-05);
    sum = fma(sum, x, -3.539590433746734e-06);
    sum = fma(sum, x, 5.804692605442228e-05);
    sum = fma(sum, x, 2.695311479436406e-05);
    sum = fma(sum, x, -0.00037836582655155634);
    sum = fma(sum, x, 6.448470478950464e-07);
    sum = fma(sum, x, 0.002778943569729359);
    sum = fma(sum, x, -0.003921435966671984);
    sum = fma(sum, x, -0.016088078397567793);
    sum = fma(sum, x, 0.0878324683166647);
    sum = fma(sum, x, -0.2166238180289958);
    sum = fma(sum, x, 0.33102527424318307);
    sum = fma(sum, x, -0.2750267353454817);
    sum = fma(sum, x, -0.11178717396062128);
    return sum;
}
